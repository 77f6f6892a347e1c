"""ONNX Runtime, on the CPU."""

import math
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as native

from blade_opt.backends.base import BackendUnavailableError, BuildError, Job
from blade_opt.backends.onnx.backend import OnnxBackend
from blade_opt.backends.onnx.differences import ONNX_RUNTIME
from blade_opt.backends.onnx.nan_guard import with_nan_guard
from blade_opt.errors import summarize
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Detour

# Its errors share no base class.
_ERRORS: tuple[type[Exception], ...] = tuple(
    each for each in vars(native).values() if isinstance(each, type) and issubclass(each, Exception)
)


def open_session(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Workers that spin on after a run would starve the Torch ops and engines that come next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except _ERRORS + (RuntimeError,) as error:
        raise BuildError(summarize(error).replace(str(path), path.name)) from error


class OnnxRuntimeEngine(Engine):
    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self._names = [each.name for each in session.get_inputs()]
        self.guarded = False  # whether the last output is the NaN guard's sum

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: t.contiguous().numpy(force=True) for name, t in zip(self._names, inputs)}
        try:
            outputs = self._session.run(None, feed)
        except _ERRORS as error:
            raise Detour(f"ONNX Runtime refused the input: {summarize(error)}") from error
        if self.guarded and not math.isfinite(outputs.pop()):
            raise Detour("a NaN or infinity reached an op that ONNX Runtime treats differently")
        return [torch.from_numpy(output) for output in outputs]


class OnnxRuntime(OnnxBackend):
    name = "onnxruntime"
    dialect = ONNX_RUNTIME
    tries_winograd = True
    precisions = ("fp16", "int8")

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise BackendUnavailableError("ONNX Runtime serves modules on the CPU only.")
        super().__init__(device)

    def parse(self, path: Path) -> None:
        open_session(path, threads=1)

    def build(self, job: Job) -> Engine:
        guarded = with_nan_guard(job.graph)
        engine = super().build(replace(job, graph=guarded or job.graph))
        assert isinstance(engine, OnnxRuntimeEngine)
        engine.guarded = guarded is not None
        return engine

    def build_model(self, path: Path, job: Job) -> Engine:
        return OnnxRuntimeEngine(open_session(path, torch.get_num_threads()))
