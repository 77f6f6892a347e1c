"""`save` and `load`."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blade_opt.generation.generator import Generator
from blade_opt.runtime.module import session_of
from blade_opt.saving.archive import SavedFileError, replacing
from blade_opt.saving.file_kinds import checked_kind
from blade_opt.saving.files import Input, Output, explained
from blade_opt.saving.modules import needs_module, pack_module, pack_weights, unpack_module
from blade_opt.saving.script_file import load_with_engines, save_with_engines
from blade_opt.saving.weights import matching_copy, record_weights

PathLike = str | os.PathLike[str]


def save(fast: Any, path: PathLike) -> None:
    """Writes what `optimize` or `optimize_generation` returned to one file, atomically."""
    device = session_of(fast).device
    with explained(f"save {path}"):
        target = Path(path).expanduser()
        # The file holds weights, so it is never more open than the one that it replaces.
        with replacing(target, target.stat().st_mode & 0o666 if target.exists() else 0o666) as file:
            output = Output(file, device)
            if isinstance(fast, Generator):
                output.add("generator", _pack_generator(fast))
            else:
                output.add("module", pack_module(fast))
                output.add("weights", pack_weights(fast, output.holds))
            output.finish()


def load(
    path: PathLike, device: torch.device | str | None = None, module: nn.Module | None = None
) -> Any:
    """What `save` wrote, ready to run. The file holds compiled code: load only one you trust.

    It also opens the TorchScript file that an optimized `ScriptModule` wrote of itself.
    `device` defaults to the one that it was saved from, or the CPU where there is no GPU.
    `module` is the original, for calls that only its Python can serve. It is left as it is.
    A warning and the report say if engines had to be rebuilt, or fell back to Torch.
    """
    with explained(f"load {path}"):
        fast, notes = _read(Path(path).expanduser(), device, module)
        session_of(fast).warm_up()
        session_of(fast).plan.reset_counters()
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return fast


def _read(path: Path, device: Any, module: nn.Module | None) -> tuple[Any, list[str]]:
    if checked_kind(path) == "torchscript":
        return load_with_engines(path, device), []
    with path.open("rb") as file:
        source = Input(file, device)
        if generator := source.section("generator"):
            return _load_generator(generator, source, module)
        return _load_module(source, module)


def _load_module(source: Input, module: nn.Module | None) -> tuple[Any, list[str]]:
    saved = source.section("module")
    unpacker = source.unpacker(saved["session"])
    fast = unpack_module(saved, source.section("weights"), unpacker, module)
    if isinstance(fast, torch.jit.ScriptModule):
        save_with_engines(fast, unpacker.session)
    return fast, source.start_serving()


def _pack_generator(fast: Generator) -> dict[str, Any]:
    for cause in filter(None, map(needs_module, fast.modules.values())):
        raise SavedFileError(cause)
    state = dict(fast.state)
    if fast.model is not None:  # the graphs hold its weights in other forms, so these are digests
        state["weights"] = record_weights(fast.model, lambda tensor: False)
    modules = {name: pack_module(each) for name, each in fast.modules.items()}
    return {"modules": modules, "state": state}


def _load_generator(
    saved: dict[str, Any], source: Input, model: nn.Module | None
) -> tuple[Generator, list[str]]:
    state = saved["state"]
    if model is not None:
        model = matching_copy(model, state["weights"], source.device)
    modules = {
        name: unpack_module(each, None, source.unpacker(each["session"]), None)
        for name, each in saved["modules"].items()
    }
    notes = source.start_serving()
    return Generator(modules, state, model), notes
