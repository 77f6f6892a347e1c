"""TensorRT as a backend."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from blade_opt.backends.base import BackendUnavailableError, BuildError, Job
from blade_opt.backends.onnx.backend import OnnxBackend
from blade_opt.backends.onnx.differences import TENSORRT
from blade_opt.backends.tensorrt.builder import Builder, profiles_for
from blade_opt.backends.tensorrt.engine import TensorRTEngine
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.ir.nodes import calls_in
from blade_opt.runtime.cuda_graphs import capture_lock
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
        self._kernels: dict[Hashable, bytes] = {}
        with torch.cuda.device(device):
            self._builder = Builder(self._library)

    def parse(self, path: Path) -> None:
        self._builder.parse(path)

    def start(self, job: Job) -> Callable[[], Engine]:
        """Converts now, since that traces. TensorRT then works without Python's lock."""
        if not self.builds_in_background:
            return super().start(job)
        model = self.convert(job.graph)
        torch.cuda.current_stream(self.device).synchronize()  # the worker has another
        self._worker = self._worker or ThreadPoolExecutor(1)  # so no build meets a context's making
        return self._worker.submit(self.build_converted, model, job).result

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:  # while it lives, calls capture no CUDA graphs
            worker.shutdown(cancel_futures=True)

    def build_model(self, path: Path, job: Job) -> Engine:
        profiles = profiles_for(job.ranges)
        with torch.cuda.device(self.device):  # a builder serves one thread
            plan = Builder(self._library).build(path, profiles, job.allows_tf32)
        kind = (*(node.target for node in calls_in(job.graph)), *profiles)
        try:
            with capture_lock:
                engine = TensorRTEngine(self._library, plan, profiles, self.device)
                engine.prepare(self._kernels.get(kind, b""))  # repeated layers share their kernels
                # Kernels shared across several profiles are suspected of hanging TensorRT.
                if kind not in self._kernels and len(profiles) == 1:
                    self._kernels[kind] = engine.compiled_kernels()
                # The worker's stream is not the caller's.
                torch.cuda.current_stream(self.device).synchronize()
        except Miss as error:
            raise BuildError(str(error)) from error
        return engine
