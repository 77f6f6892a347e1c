"""TensorRT as a backend."""

from dataclasses import replace
from pathlib import Path

import torch

from blade_opt.backends.base import BackendUnavailableError, BuildError, Job
from blade_opt.backends.onnx.backend import OnnxBackend
from blade_opt.backends.onnx.differences import TENSORRT
from blade_opt.backends.tensorrt.builder import Builder, profiles_for
from blade_opt.backends.tensorrt.engine import TensorRTEngine
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.passes.arithmetic import tf32_use
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss


class TensorRT(OnnxBackend):
    name = "tensorrt"
    dialect = TENSORRT
    precisions = ("fp16", "bf16")

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise BackendUnavailableError("TensorRT serves modules on a CUDA device only.")
        super().__init__(device)
        self._library = load_library()
        self.stalls_on_new_shapes = self._library.is_rtx
        self.dialect = replace(TENSORRT, always_tf32=self._library.is_rtx)
        with torch.cuda.device(device):
            self._builder = Builder(self._library)

    def parse(self, path: Path) -> None:
        self._builder.parse(path)

    def build_model(self, path: Path, job: Job) -> Engine:
        profiles = profiles_for(job.ranges)
        allowed = tf32_use(job.graph)
        with torch.cuda.device(self.device):
            plan = self._builder.build(path, profiles, allow_tf32=bool(allowed) and all(allowed))
        engine = TensorRTEngine(self._library, plan, profiles, self.device)
        try:
            engine.prepare()
        except Miss as error:
            raise BuildError(str(error)) from error
        return engine
