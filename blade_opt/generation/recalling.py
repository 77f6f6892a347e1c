"""Caching a region whole, so that a second run need not trace it.

Only tracing shows all that a user's `forward` depends on. So this serves models that are made of
library layers alone, and a hit is still checked on the samples.
"""

import inspect
import os
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blade_opt.api import optimize
from blade_opt.calls import shapes_of
from blade_opt.capture.snapshot import own_hooks
from blade_opt.compare import TF32_TOLERANCE, Tolerance, compare, tolerance_at
from blade_opt.config import Config
from blade_opt.pipeline.candidates import choose_backends
from blade_opt.pipeline.entries import Entries, is_lasting
from blade_opt.runtime.module import session_of
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.files import Input
from blade_opt.saving.machine import version_of
from blade_opt.saving.modules import needs_module, pack_module, unpack_around
from blade_opt.saving.tensors import content_digest
from blade_opt.structure import split

Calls = list[tuple[Any, ...]]
_LIBRARIES = ("transformers", "torch", "kernels")  # transformers takes decorators from the last
_OF_EVERY_MODULE = vars(nn.Module()).keys()


def describe_model(model: nn.Module) -> Any:
    """All that a trace of the model depends on, or None if it may run the user's code."""
    if not all(map(_is_library_code, {type(module) for module in model.modules()})):
        return None
    layers, digest = [], cache(content_digest)  # a tied embedding appears several times
    for path, module in model.named_modules():
        kind, own = type(module), vars(module)
        if "forward" in own or any(own_hooks(module)):
            return None
        held = {name: own[name] for name in own.keys() - _OF_EVERY_MODULE}
        held |= {**module._parameters, **module._buffers}
        layers.append(
            [path, repr(kind), {name: _describe(held[name], digest) for name in sorted(held)}]
        )
    return [layers, version_of("transformers")]


def _is_library_code(kind: type) -> bool:
    """Whether nobody has patched a method of the class, or a function of its file."""
    if kind.__module__.partition(".")[0] not in _LIBRARIES:
        return False
    packages = filter(None, map(sys.modules.get, _LIBRARIES))
    homes = tuple(f"{folder}{os.sep}" for each in packages for folder in each.__path__)
    spaces = (*map(vars, kind.__mro__), vars(sys.modules[kind.__module__]))
    functions = (getattr(each, "__func__", each) for space in spaces for each in space.values())
    files = {inspect.getfile(each) for each in functions if inspect.isfunction(each)}
    return all(file.startswith(homes) or _is_python_itself(file) for file in files)


def _is_python_itself(file: str) -> bool:
    return file.startswith("<frozen") or str(Path(file).parent) == sysconfig.get_path("stdlib")


def _describe(value: Any, digest: Callable[[torch.Tensor], str]) -> str:
    """An address in a `repr` can only cost a miss."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.shape} {value.stride()} {digest(value)}"
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)


def optimize_region(
    region: nn.Module, calls: Calls, config: Config, device: torch.device, made_of: Any
) -> Any:
    """What `optimize` gives. `made_of` describes what the region was made of, if anything can."""
    notes: list[str] = []
    entries = Entries.of(config, device, choose_backends(config, device)[0], notes.append)
    if entries is None or made_of is None or config.precision in ("fp8", "int8"):  # calibrated
        return optimize(region, calls, config)
    key = entries.key(_problem(region, calls, config, made_of))
    assert key is not None
    weights = [*region.parameters(), *region.buffers()]
    fast = entries.read(key, weights, partial(_unpack, region, calls, config))
    if fast is None:
        fast = optimize(region, calls, config)
        plan = session_of(fast).plan
        if not needs_module(fast) and is_lasting(plan.fallbacks, plan.placements):
            entries.write(key, weights, partial(pack_module, fast))
    for note in notes:
        session_of(fast).plan.note(note)
    return fast


def _problem(region: nn.Module, calls: Calls, config: Config, made_of: Any) -> Any:
    options = {name: each for name, each in vars(config).items() if not name.startswith("cache_")}
    sampled = [shapes_of(split(call)[1]) for call in calls]
    return [made_of, type(region).__name__, sampled, repr(options), _allows_tf32()]


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _unpack(region: nn.Module, calls: Calls, config: Config, saved: Any, source: Input) -> Any:
    unpacker = source.unpacker(saved["session"])
    unpacker.arrival.strict = True
    fast = unpack_around(region, saved, unpacker)
    floors = [Tolerance().limit(each.dtype) for each in region.parameters()]
    floors += [] if config.precision == "model" else [tolerance_at(config.precision)]
    floors += [TF32_TOLERANCE] if source.device.type == "cuda" and _allows_tf32() else []
    tolerance = Tolerance(config.tolerance, max(floors))
    for call in calls:
        if problem := compare(fast(*call), region(*call), tolerance).problem:
            raise SavedFileError(f"on these samples, {problem}")
    source.start_serving()
    return fast
