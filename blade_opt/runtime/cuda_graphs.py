"""Capturing and replaying CUDA graphs.

All graphs of one module share a memory pool and an input buffer. That is safe because they run one
at a time: a lock orders the host, an event orders the streams, and each call's outputs are copied
out before the next may start.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from blade_opt.runtime.capture_streams import CaptureStream, lend_stream

MAX_GRAPHS = 256
MAX_CONTEXTS = 16  # in graphs of shapes that are not hot
_ALIGNMENT = 256
_capture_lock = threading.RLock()  # Torch allows one capture at a time in a process

Run = Callable[..., Sequence[torch.Tensor]]


@dataclass(eq=False)
class Replay:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    run: Run  # owns what the graph points to, such as TensorRT contexts


class GraphStore:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.size = self.contexts = 0
        self._pool: Any = None
        self._side: CaptureStream | None = None
        self._anchor: torch.cuda.CUDAGraph | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._done = torch.cuda.Event()
        self._stream: torch.cuda.Stream | None = None
        self._handle = -1
        self._first_caller: int | None = None
        self._warming: int | None = None
        self._shared = False

    def join(self) -> None:
        """Makes the current stream wait for the module's last work. Call with the lock held."""
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        if handle != self._handle:
            self._stream, self._handle = torch.cuda.current_stream(self.device), handle
            self._done.wait(self._stream)

    def leave(self) -> None:
        self._done.record(self._stream)

    def replay(self, replay: Replay, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self.lock:
            self.join()
            if len(inputs) == 1:
                replay.inputs[0].copy_(inputs[0])
            elif inputs:
                torch._foreach_copy_(replay.inputs, list(inputs))
            replay.graph.replay()
            outputs = [output.clone() for output in replay.outputs]
            self.leave()
        return outputs

    def may_capture(self, repeated: bool) -> bool:
        """Whether a call should capture as it goes, given whether its shapes came before.

        While any stream captures, `torch.cuda.synchronize()` and random ops fail in every other
        thread. So a program with several working threads captures only in `warmup`.
        """
        caller = threading.get_ident()
        if caller == self._warming:
            return self.size < MAX_GRAPHS
        self._first_caller = self._first_caller or caller
        self._shared |= caller != self._first_caller
        if not repeated or self._shared or self.size >= MAX_GRAPHS:
            return False
        return all(each.daemon or each.ident == caller for each in threading.enumerate())

    @property
    def is_warming(self) -> bool:
        return self._warming is not None

    @contextmanager
    def warming(self) -> Iterator[None]:
        """This thread's calls capture every shape at once."""
        self._warming = threading.get_ident()
        try:
            yield
        finally:
            self._warming = None

    def capture(self, run: Run, inputs: Sequence[torch.Tensor]) -> Replay:
        """Raises whatever `run` raises, or RuntimeError if it cannot be captured."""
        with self.lock, _capture_lock, torch.inference_mode(False), torch.no_grad():
            self.join()
            statics = self._static_like(inputs)
            for static, given in zip(statics, inputs):
                static.copy_(given)
            graph = torch.cuda.CUDAGraph()
            with _without_collecting(), self._side_stream(), torch.random.fork_rng([self.device]):
                run(*statics)  # libraries load kernels and plan on their first run
                outputs = self._record(graph, run, statics)
            self.leave()
        self._anchor = self._anchor or graph  # the pool lives only while one of its graphs does
        return Replay(graph, statics, [_borrowed(output) for output in outputs], run)

    def _record(
        self, graph: torch.cuda.CUDAGraph, run: Run, statics: list[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        if self._anchor is None:
            self._pool = torch.cuda.graph_pool_handle()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            return run(*statics)
        finally:
            self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Torch leaves its allocator and generator in capture mode, where random ops raise.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
            with warnings.catch_warnings(action="ignore"):
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise

    def reset(self) -> None:
        """Starts a new pool, so that the old one is freed with its last graph."""
        self._anchor, self.size, self.contexts = None, 0, 0
        self._buffer = self._buffer.new_empty(0)

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        self._side = self._side or lend_stream(self, self.device)
        side, caller = self._side.stream, torch.cuda.current_stream(self.device)
        side.wait_stream(caller)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(side):
                self._side.hold_workspaces()
                yield
        finally:
            caller.wait_stream(side)

    def _static_like(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        offsets = [0]
        for tensor in inputs:
            offsets.append(offsets[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
        if offsets[-1] > len(self._buffer):  # older graphs keep the older buffer
            self._buffer = self._buffer.new_empty(max(offsets[-1], 2 * len(self._buffer)))
        return [
            self._buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(offsets, inputs)
        ]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Freeing an old engine or graph would break a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without owning it, so that later graphs can reuse it."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
