"""Each backend's engines as data, and back: as they were built, or else built again."""

import importlib
from dataclasses import dataclass, field
from typing import Any

import torch

from blade_opt.backends.base import BackendUnavailableError, BuildError
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss
from blade_opt.saving.archive import SavedFileError

# The entries of `describe_machine` that each backend's compiled code is tied to.
_TIED_TO = {
    "onnxruntime": (),
    "tensorrt": ("processor",),
    "fused": ("processor", "triton", "kernels"),
    "inductor": ("processor", "triton", "kernels", "torch", "python"),
}


def _saver(backend: str) -> Any:
    if backend not in _TIED_TO:
        raise SavedFileError(f"it has an engine of the unknown backend {backend!r}")
    return importlib.import_module(f"blade_opt.saving.backends.{backend}")


def pack_engine(backend: str, engine: Engine) -> dict[str, Any]:
    return _saver(backend).pack(engine)


class UnusableError(Exception):
    """An engine can be neither loaded nor rebuilt here."""


@dataclass
class Arrival:
    """Brings saved engines onto this machine, and notes each that did not come as it was."""

    device: torch.device
    built_for: str  # a device type
    changes: dict[str, str]  # how this machine differs, by entry of `describe_machine`
    strict: bool  # whether to refuse a rebuild or a fallback
    notes: list[str] = field(default_factory=list)

    def engine(self, name: str, saved: dict[str, Any]) -> Engine:
        """Raises UnusableError."""
        try:
            if self.built_for != self.device.type:
                raise BackendUnavailableError(f"they were built for {self.built_for}")
            return self._restored(name, saved)
        except (BackendUnavailableError, BuildError, Miss, ImportError, RuntimeError) as error:
            self._depart(f"The {name} engines fall back to Torch on {self.device}: {error}")
            raise UnusableError(str(error)) from error

    def fits(self, name: str) -> bool:
        return not self.changes.keys() & _TIED_TO[name]

    def _restored(self, name: str, saved: dict[str, Any]) -> Engine:
        backend = _saver(name)
        cause = "; ".join(self.changes[key] for key in _TIED_TO[name] if key in self.changes)
        if not cause:
            try:
                return backend.restore(saved, self.device)
            except BuildError as error:
                cause = str(error)
        if self.strict:
            self._depart(f"The {name} engines would have to be rebuilt: {cause}")
        engine = backend.rebuild(saved, self.device)
        self._depart(f"The {name} engines were rebuilt: {cause}")
        return engine

    def _depart(self, note: str) -> None:
        note = note.rstrip(".")
        if self.strict:
            raise SavedFileError(f"on_miss is raise. {note}")
        if f"{note}." not in self.notes:
            self.notes.append(f"{note}.")
