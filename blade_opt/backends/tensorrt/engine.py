"""Running a TensorRT engine on Torch's tensors, on the caller's stream."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from blade_opt.backends.base import BuildError
from blade_opt.backends.tensorrt.library import Library
from blade_opt.calls import Shapes
from blade_opt.ir.sizes import Range
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss

_ALIGNMENT = 256


@dataclass
class _Context:
    native: Any
    scratch_bytes: int
    shapes: Shapes | None = None
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    done: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class TensorRTEngine(Engine):
    needs_a_context = True

    def __init__(
        self, library: Library, plan: Any, profiles: Sequence[Range], device: torch.device
    ) -> None:
        self._library, self.profiles, self._device = library, list(profiles), device
        self.stalls_on_new_shapes = library.is_rtx
        with torch.cuda.device(device):
            self._runtime = library.trt.Runtime(library.logger)
            self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise BuildError(f"TensorRT cannot load the engine on this GPU: {library.words()}")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [f"input_{i}" for i in range(sum(n.startswith("input_") for n in names))]
        self._outputs = [f"output_{i}" for i in range(len(names) - len(self._inputs))]
        self._dtypes = [library.dtype(engine.get_tensor_dtype(name)) for name in self._outputs]
        self._options, self._kernels = library.context_options(engine)
        self._contexts: dict[int, _Context] = {}
        self._lock = threading.Lock()
        self._lender: TensorRTEngine | None = None

    def prepare(self, kernels: bytes = b"") -> None:
        """Makes a context for each profile now, since TensorRT for RTX compiles kernels then."""
        if kernels and self._kernels is not None:
            self._kernels.deserialize(kernels)  # if it refuses them, they are compiled again
        with torch.cuda.device(self._device):
            self._contexts = {index: self._context(index) for index in range(len(self.profiles))}

    def compiled_kernels(self) -> bytes:
        """Those of TensorRT for RTX, which `prepare` takes."""
        return b"" if self._kernels is None else bytes(self._kernels.serialize())

    def serialize(self) -> tuple[bytes, bytes]:
        return bytes(self._engine.serialize()), self.compiled_kernels()

    def for_capture(self) -> "TensorRTEngine":
        """A captured graph points into its context, so no other call may change that context."""
        twin = copy.copy(self)
        twin._contexts, twin._lock, twin._lender = {}, threading.Lock(), self
        return twin

    def _context(self, profile: int) -> _Context:
        extent = self.profiles[profile]
        # The graph will serve all calls of a fixed shape, so it can take that context over.
        if self._lender and extent.min == extent.max:
            with self._lender._lock:
                if profile in self._lender._contexts:
                    return self._lender._contexts.pop(profile)
        native = self._engine.create_execution_context(self._options)
        stream = torch.cuda.current_stream().cuda_stream
        if native is None or not native.set_optimization_profile_async(profile, stream):
            raise Miss(f"TensorRT made no context: {self._library.words()}")
        return _Context(native, self._engine.get_device_memory_size_for_profile_v2(profile))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        shapes = tuple(tuple(tensor.shape) for tensor in inputs)
        profile = next((i for i, each in enumerate(self.profiles) if each.holds(shapes)), None)
        if profile is None:
            raise Miss(f"shapes {[list(shape) for shape in shapes]} are outside an engine's range")
        with self._lock, torch.cuda.device(self._device):
            if profile not in self._contexts:
                self._contexts[profile] = self._context(profile)
            context = self._contexts[profile]
            if context.shapes != shapes:
                self._reshape(context, shapes)
            return self._enqueue(context, list(map(_bindable, inputs)))

    def _reshape(self, context: _Context, shapes: Shapes) -> None:
        context.shapes = None
        if not all(map(context.native.set_input_shape, self._inputs, shapes)):
            raise Miss(f"TensorRT refused the shapes: {self._library.words()}")
        found = [context.native.get_tensor_shape(name) for name in self._outputs]
        if any(dims.__len__() < 0 or -1 in tuple(dims) for dims in found):
            raise Miss(f"TensorRT found no output shapes: {self._library.words()}")
        context.shapes, context.output_shapes = shapes, list(map(tuple, found))

    def _enqueue(self, context: _Context, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # Torch frees memory in stream order, so these outlive the work queued here.
        scratch = torch.empty(context.scratch_bytes + 1, dtype=torch.uint8, device=self._device)
        outputs = [
            scratch.new_empty(shape, dtype=dtype)
            for shape, dtype in zip(context.output_shapes, self._dtypes)
        ]
        native, stream = context.native, torch.cuda.current_stream()
        native.set_device_memory(scratch.data_ptr(), context.scratch_bytes)
        for name, tensor in zip(self._inputs + self._outputs, inputs + outputs):
            # An empty tensor has no address, but TensorRT wants one.
            native.set_tensor_address(name, tensor.data_ptr() or scratch.data_ptr())
        ordered = not torch.cuda.is_current_stream_capturing()
        if ordered:  # a context may not run on two streams at once
            context.done.wait(stream)
        if not native.execute_async_v3(stream.cuda_stream):
            raise Miss(f"TensorRT did not run: {self._library.words()}")
        if ordered:
            context.done.record(stream)
        return outputs


def _bindable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
