"""Caching a whole optimized module, which saves its capture too.

Only tracing shows all that a user's `forward` depends on. So this is for modules whose code comes
from blade_opt and transformers, as generation's regions do.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from blade_opt.calls import shapes_of
from blade_opt.capture.snapshot import own_hooks, snapshot
from blade_opt.compare import DEFAULT_TOLERANCE, TF32_TOLERANCE, Tolerance, compare
from blade_opt.config import Config
from blade_opt.errors import summarize
from blade_opt.pipeline.caching import HIT_NOTE, PASSING, describe_tools, store_for
from blade_opt.pipeline.candidates import choose_backends
from blade_opt.pipeline.sampling import device_of
from blade_opt.runtime.module import session_of
from blade_opt.saving.archive import SavedFileError, digest
from blade_opt.saving.files import MALFORMED, Input, Output
from blade_opt.saving.fingerprint import fingerprint
from blade_opt.saving.machine import version_of
from blade_opt.saving.modules import needs_module, pack_module, unpack_around
from blade_opt.structure import split

Calls = list[tuple[Any, ...]]
_LOWERED = {"model": torch.float64, "fp16": torch.float16, "bf16": torch.bfloat16}
_LIBRARIES = ("blade_opt.", "transformers.", "torch.")


def recall_or(
    optimize: Callable[[nn.Module, Calls, Config], Any],
    module: nn.Module,
    calls: Calls,
    config: Config,
) -> Any:
    """What `optimize(module, calls, config)` gives, from the engine cache if it has that."""
    store, device = store_for(config), device_of(module)
    if store is None or device is None or config.precision not in _LOWERED or _is_custom(module):
        return optimize(module, calls, config)
    key, notes = _key(module, calls, config, device), []
    try:
        if (file := store.open(key)) is not None:
            with file:
                return _checked(_read(file, snapshot(module), device), module, calls, config)
    except (SavedFileError, OSError, *MALFORMED) as error:
        notes.append(f"An entry of the engine cache was built again: {summarize(error)}")
    fast = optimize(module, calls, config)
    plan = session_of(fast).plan
    if not needs_module(fast) and not any(each.reason in PASSING for each in plan.fallbacks):
        try:
            with store.writing(key) as file:
                output = Output(file, device, _weights(fast.module))
                output.add("module", pack_module(fast))
                output.finish(with_kernels=False)
        except (SavedFileError, OSError) as error:
            notes.append(f"The engine cache was not written: {summarize(error)}")
    for note in notes:
        plan.note(note)
    return fast


def _is_custom(module: nn.Module) -> bool:
    return any(
        not type(each).__module__.startswith(_LIBRARIES) or any(own_hooks(each))
        for each in module.modules()
    )


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _key(module: nn.Module, calls: Calls, config: Config, device: torch.device) -> str:
    options = {name: each for name, each in vars(config).items() if not name.startswith("cache_")}
    described = [
        fingerprint(module),
        [shapes_of(split(call)[1]) for call in calls],
        options,
        describe_tools(device, choose_backends(config, device)[0]),
        version_of("transformers"),
        _allows_tf32(device),
    ]
    return digest(json.dumps(described, default=repr).encode())


def _allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _read(file: Any, own: nn.Module, device: torch.device) -> Any:
    source = Input(file, device, _weights(own))
    saved = source.section("module")
    unpacker = source.unpacker(saved["session"])
    unpacker.arrival.strict = True
    fast = unpack_around(own, saved, unpacker)
    source.start_serving()
    return fast


def _checked(fast: Any, module: nn.Module, calls: Calls, config: Config) -> Any:
    session = session_of(fast)
    dtypes = {_LOWERED[config.precision], *(each.dtype for each in module.parameters())}
    floors = [DEFAULT_TOLERANCE.get(dtype, 0.0) for dtype in dtypes]
    tolerance = Tolerance(
        config.tolerance, max(*floors, TF32_TOLERANCE * _allows_tf32(session.device))
    )
    session.serving = False  # so that these calls are neither counted nor captured
    for call in calls:
        if problem := compare(fast(*call), module(*call), tolerance).problem:
            raise SavedFileError(f"on these samples, {problem}")
    session.plan.note(HIT_NOTE)
    session.start_serving()
    return fast
