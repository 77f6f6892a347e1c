"""Reading and writing entries of the engine cache, where a failure only costs a build."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from blade_opt.backends.base import Backend
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.config import Config
from blade_opt.errors import summarize
from blade_opt.plan import Fallback, Placement, Reason
from blade_opt.saving.archive import SavedFileError, digest
from blade_opt.saving.cache import Store, default_folder
from blade_opt.saving.files import MALFORMED, Input, Output
from blade_opt.saving.machine import describe_machine, source_digest, version_of
from blade_opt.saving.values import Encoder

HIT_NOTE = "Engines and timings came from the engine cache."
_LIBRARIES = ("onnx", "onnx-ir", "onnxscript", "onnx-graphsurgeon", "onnxruntime", "torchvision")
# Another run may have more memory, more time or other samples.
_PASSING = (Reason.BUILD_FAILED, Reason.OUT_OF_TIME, Reason.DISAGREES, Reason.NO_SAMPLE)


def is_lasting(fallbacks: Iterable[Fallback], placements: Iterable[Placement]) -> bool:
    passing = any(each.reason in _PASSING for each in fallbacks)
    return not passing and not any(each.in_doubt for each in placements)


@dataclass
class Entries:
    """An entry refers to the `weights` given, so it holds only those that a backend made."""

    store: Store
    device: torch.device
    backends: list[Backend]
    note: Callable[[str], None]

    @classmethod
    def of(
        cls,
        config: Config,
        device: torch.device,
        backends: list[Backend],
        note: Callable[[str], None],
    ) -> "Entries | None":
        """None if the cache is off, or if an entry could not stand for the build asked for."""
        if not config.cache_limit or config.dump_dir or callable(config.tolerance):
            return None
        folder = (config.cache_dir or default_folder()) / "engines"
        return cls(Store(folder, int(config.cache_limit * 2**30)), device, backends, note)

    def key(self, problem: Any) -> str | None:
        """Of the problem and of the tools that solve it. None if it cannot be written down."""
        names = [backend.name for backend in self.backends]
        tools = {
            **describe_machine(self.device),
            **{name: version_of(name) for name in _LIBRARIES},
            "blade_opt": source_digest(),
            "backends": names,
            "tensorrt": "tensorrt" in names and load_library().version,
            "device": self.device,
            "threads": self.device.type == "cpu" and torch.get_num_threads(),
        }
        encoder = Encoder(digest)
        try:
            described = encoder.encode([problem, tools])
        except SavedFileError:
            return None
        return digest(json.dumps([described, encoder.storages.entries]).encode())

    def read[Made](
        self, key: str, weights: Sequence[torch.Tensor], unpack: Callable[[Any, Input], Made]
    ) -> Made | None:
        """What `unpack` makes of the entry. It raises SavedFileError to refuse one."""
        try:
            if (file := self.store.open(key)) is None:
                return None
            with file:
                source = Input(file, self.device, weights)
                entry = source.section("entry")
            made = unpack(entry, source)
        except (SavedFileError, OSError, *MALFORMED) as error:
            self.note(f"An entry of the engine cache was built again: {summarize(error)}")
            return None
        self.note(HIT_NOTE)
        return made

    def write(self, key: str, weights: Sequence[torch.Tensor], pack: Callable[[], Any]) -> None:
        try:
            with self.store.writing(key) as file:
                output = Output(file, self.device, weights)
                output.add("entry", pack())
                output.finish(with_kernels=False)  # Triton's own cache has them
        except (SavedFileError, OSError) as error:
            self.note(f"The engine cache was not written: {summarize(error)}")
