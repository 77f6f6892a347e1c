"""TensorRT as a backend."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from blade_opt.backends.base import BackendUnavailableError, BuildError, Job
from blade_opt.backends.onnx.backend import OnnxBackend, with_source
from blade_opt.backends.onnx.differences import TENSORRT
from blade_opt.backends.tensorrt.builder import Builder, profiles_for
from blade_opt.backends.tensorrt.engine import TensorRTEngine
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.ir.nodes import calls_in
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss


class TensorRT(OnnxBackend):
    name = "tensorrt"
    dialect = TENSORRT
    precisions = ("fp16", "bf16")
    most_engines_tried = 4  # each has a context, whose memory TensorRT keeps even if it loses

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise BackendUnavailableError("TensorRT serves modules on a CUDA device only.")
        super().__init__(device)
        self._library = load_library()
        self.stalls_on_new_shapes = self._library.is_rtx
        self.builds_in_background = self._library.is_rtx  # the other package times kernels
        self.dialect = replace(TENSORRT, always_tf32=self._library.is_rtx)
        self._worker: ThreadPoolExecutor | None = None
        self._compiling = threading.Lock()  # so that no build meets the making of a context
        self._kernels: dict[Hashable, bytes] = {}
        with torch.cuda.device(device):
            self._builder = Builder(self._library)

    def parse(self, path: Path) -> None:
        self._builder.parse(path)

    def start(self, job: Job) -> Callable[[], Engine]:
        """Only the builder works in the background. It alone never waits for Python's lock."""
        if not self.builds_in_background:
            return super().start(job)
        model = self.convert(job.graph)
        torch.cuda.current_stream(self.device).synchronize()  # the worker has another

        def build() -> Any:
            with model.on_disk(job.name, job.dump) as path:
                return self._plan(path, job)

        self._worker = self._worker or ThreadPoolExecutor(1)
        plan = self._worker.submit(build)
        return lambda: with_source(self._engine(plan.result(), job), model, job)

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:  # while it lives, calls capture no CUDA graphs
            worker.shutdown(cancel_futures=True)

    def build_model(self, path: Path, job: Job) -> Engine:
        return self._engine(self._plan(path, job), job)

    def _plan(self, path: Path, job: Job) -> Any:
        with self._compiling, torch.cuda.device(self.device):
            return self._builder.build(path, profiles_for(job.ranges), job.allows_tf32)

    def _engine(self, plan: Any, job: Job) -> Engine:
        profiles = profiles_for(job.ranges)
        kind = (*(node.target for node in calls_in(job.graph)), *profiles)
        try:
            with self._compiling:
                engine = TensorRTEngine(self._library, plan, profiles, self.device)
                engine.prepare(self._kernels.get(kind, b""))  # repeated layers share their kernels
                if kind not in self._kernels and len(profiles) == 1:  # not shown safe with several
                    self._kernels[kind] = engine.compiled_kernels()
        except Miss as error:
            raise BuildError(str(error)) from error
        return engine
