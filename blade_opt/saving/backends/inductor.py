"""Inductor's kernels, in the form in which Torch itself caches them, which is a pickle."""

import logging
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundle

from blade_opt.backends.base import BuildError
from blade_opt.backends.inductor import Compiled, Inductor, InductorEngine
from blade_opt.errors import summarize
from blade_opt.saving.backends.fused import retune

_log = logging.getLogger(__name__)


def pack(engine: InductorEngine) -> dict[str, Any]:
    kernels = [(guard, _serialized(compiled)) for guard, compiled in engine.kernels]
    return {"source": engine.source, "kernels": kernels, "device": _index_of(engine)}


def _index_of(engine: InductorEngine) -> int | None:
    """As a number, which a load onto another device leaves as it is."""
    return engine.source["device"].index


def _serialized(compiled: Compiled) -> bytes | None:
    if isinstance(compiled, _Loaded):
        return compiled.data
    try:
        return Bundle.serialize_compile_artifacts(Bundle(compiled))
    except Exception:  # it has no error class of its own; a load then compiles again, and says so
        _log.debug("Torch cannot serialize these kernels.", exc_info=True)
        return None


class _Loaded:
    def __init__(self, data: bytes) -> None:
        self.data, self._compiled = data, Bundle.deserialize_compile_artifacts(data).compiled_fn

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return self._compiled(*inputs)


def restore(saved: dict[str, Any], device: torch.device) -> InductorEngine:
    if saved["device"] != device.index:  # the generated code names its GPU
        raise BuildError(f"they were compiled for cuda:{saved['device']}")
    if any(data is None for _, data in saved["kernels"]):
        raise BuildError("Torch could not save their kernels")
    try:
        kernels: Any = [(guard, _Loaded(data)) for guard, data in saved["kernels"]]
    except Exception as error:  # as above
        raise BuildError(f"Torch cannot load their kernels: {summarize(error)}") from error
    return InductorEngine(saved["source"], kernels)


def rebuild(saved: dict[str, Any], device: torch.device) -> InductorEngine:
    if device.type == "cuda":
        retune(saved["source"], device)
    return Inductor(device).compile(saved["source"])
