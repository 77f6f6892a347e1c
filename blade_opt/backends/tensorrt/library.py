"""The one import of TensorRT, and the differences between its two packages."""

import importlib
import threading
from functools import cache
from typing import Any

import torch

from blade_opt.backends.base import BackendUnavailableError

INSTALL_HINT = "Install it with: pip install 'blade_opt[tensorrt]' (or 'blade_opt[tensorrt-rtx]')."


class Library:
    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = hasattr(trt, "ComputeCapability")
        self.version = f"{trt.__name__} {trt.__version__}"
        complaints = self._complaints = threading.local()

        def complain(message: str) -> None:
            complaints.latest = [*getattr(complaints, "latest", [])[-2:], message]

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    complain(message)

        class Recorder(trt.IErrorRecorder):
            def report_error(self, code: Any, message: str) -> bool:
                complain(message)
                return False  # TensorRT decides what is fatal

            def num_errors(self) -> int:
                return 0

        self.logger, self.recorder = Logger(), Recorder()
        # A build logs tens of thousands of lines. For each, a logger in Python waits for its lock.
        self.native_logger = trt.Logger(trt.Logger.INTERNAL_ERROR)

    def words(self) -> str:
        """What TensorRT last complained of. Most of its calls return only None or False."""
        return " ".join(vars(self._complaints).pop("latest", ["TensorRT gave no cause"]))[:600]

    def dtype(self, dtype: Any) -> torch.dtype | None:
        names = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
        return getattr(torch, names.get(dtype.name, dtype.name.lower()), None)

    def target_this_gpu(self, config: Any) -> None:
        if self.is_rtx and torch.cuda.is_available():
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.trt.ComputeCapability.CURRENT, 0)

    def context_options(self, engine: Any) -> Any:
        """Contexts get scratch memory from Torch, and on RTX share their compiled kernels."""
        managed = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return managed, None
        options = engine.create_runtime_config()
        options.set_execution_context_allocation_strategy(managed)
        # Compiling in the background would swap kernels under a captured graph.
        strategy = self.trt.DynamicShapesKernelSpecializationStrategy.NONE
        options.dynamic_shapes_kernel_specialization_strategy = strategy
        kernels = options.create_runtime_cache()
        options.set_runtime_cache(kernels)
        return options, kernels


@cache
def load_library() -> Library:
    causes = []
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return Library(importlib.import_module(name))
        except (ImportError, OSError) as error:
            causes.append(str(error))
    raise BackendUnavailableError(f"TensorRT is not usable ({'; '.join(causes)}). {INSTALL_HINT}")
