"""The other ways to run a model, each at its best settings.

Each takes its own copy of the module and the calls that it will be timed on.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from blade_opt.calls import shapes_of
from blade_opt.capture import torchscript
from blade_opt.ir.nodes import tensors_in
from blade_opt.ir.sizes import hull
from blade_opt.shape_infer.samples import Sample

Function = Callable[..., Any]
Prepare = Callable[[nn.Module, Sequence[Sample]], Function]


def _shapes(call: Sample) -> Any:
    return shapes_of(tensors_in((call.args, call.kwargs)))


def _varies(calls: Sequence[Sample]) -> bool:
    return len(set(map(_shapes, calls))) > 1


def eager(module: nn.Module, calls: Sequence[Sample]) -> Function:
    """On a GPU, with channels-last weights, which cuDNN prefers."""
    on_gpu = any(parameter.is_cuda for parameter in module.parameters())
    flat = all(parameter.dim() != 5 for parameter in module.parameters())
    return module.to(memory_format=torch.channels_last) if on_gpu and flat else module


def cuda_graph(module: nn.Module, calls: Sequence[Sample]) -> Function:
    """One graph for each shape. Inputs are copied in; outputs are not copied out."""
    function, pool, graphs = eager(module, calls), torch.cuda.graph_pool_handle(), {}
    torch.cuda.set_sync_debug_mode("error")  # a capture that fails would spoil later ones
    try:
        with _as_if_capturing():
            function(*calls[0].args, **calls[0].kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for call in {_shapes(call): call for call in calls}.values():
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (call.args, call.kwargs))
        function(*args, **kwargs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            result = function(*args, **kwargs)
        graphs[_shapes(call)] = (
            graph,
            tensors_in((args, kwargs)),
            result,
            function,
        )  # owns the weights

    def replay(*args: Any, **kwargs: Any) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        graph, inputs, result, _ = graphs[shapes_of(given)]
        torch._foreach_copy_(inputs, given)
        graph.replay()
        return result

    return replay


def _as_if_capturing() -> Any:
    """transformers skips its host reads only during a capture."""
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)


def frozen_script(module: nn.Module, calls: Sequence[Sample]) -> Function:
    eager(module, calls)
    try:
        return torchscript.freeze(torchscript.script(module))
    except Exception:  # most models do not script, and their users trace them
        logging.getLogger(__name__).debug("The module is traced instead.", exc_info=True)
        given = {"example_kwarg_inputs": calls[0].kwargs} if calls[0].kwargs else {}
        traced = torchscript.trace(
            module, calls[0].args or None, strict=False, check_trace=False, **given
        )
        return torchscript.freeze(traced)


def torch_compile(module: nn.Module, calls: Sequence[Sample]) -> Function:
    """With CUDA graphs, as in reduce-overhead mode, and with weights frozen."""
    torch._inductor.config.freezing = True  # read by Dynamo too, so it cannot be a local option
    compiled = torch.compile(
        eager(module, calls), mode="reduce-overhead", dynamic=_varies(calls) or None
    )
    try:
        for call in calls:
            compiled(*call.args, **call.kwargs)
    finally:
        torch._inductor.config.freezing = False
    return compiled


def torch_tensorrt(module: nn.Module, calls: Sequence[Sample], **options: Any) -> Any:
    import torch_tensorrt as library

    widest = max(calls, key=lambda call: min(min(shape, default=2) for shape in _shapes(call)))
    extent, sizes = hull(list(map(_shapes, calls))), torch.export.ShapesCollection()
    dims: dict[tuple[int, int, int], Any] = {}
    for tensor, low, high in zip(tensors_in((widest.args, widest.kwargs)), extent.min, extent.max):
        varying = [(d, a, b) for d, (a, b) in enumerate(zip(low, high)) if a != b]
        for d, a, b in varying:
            dims.setdefault((d, a, b), torch.export.Dim(f"size_{len(dims)}", min=a, max=b))
        sizes[tensor] = {key[0]: dims[key] for key in varying}
    program = torch.export.export(module, widest.args, widest.kwargs, dynamic_shapes=sizes)
    return library.dynamo.compile(
        program,
        arg_inputs=widest.args,
        kwarg_inputs=widest.kwargs,
        use_python_runtime=True,
        use_explicit_typing=True,
        **options,
    )


def with_its_cuda_graphs(compiled: Any) -> Function:
    """Torch-TensorRT's graph mode is global, so it is switched on around each call."""
    import torch_tensorrt as library

    state = library.runtime._cudagraphs
    graphed = library.runtime.enable_cudagraphs(compiled).__enter__()
    on, state._PY_RT_CUDAGRAPHS = state._PY_RT_CUDAGRAPHS, state.CudaGraphsMode.STANDARD

    def run(*args: Any, **kwargs: Any) -> Any:
        state._PY_RT_CUDAGRAPHS = on
        try:
            return graphed(*args, **kwargs)
        finally:
            state._PY_RT_CUDAGRAPHS = state.CudaGraphsMode.STANDARD

    return run


def peers_on(device: torch.device, **tensorrt_options: Any) -> dict[str, Prepare]:
    peers: dict[str, Prepare] = {
        "eager": eager,
        "TorchScript": frozen_script,
        "torch.compile": torch_compile,
    }
    if device.type == "cuda":
        plain = partial(torch_tensorrt, **tensorrt_options)
        peers = {"eager": eager, "CUDA graph": cuda_graph, **peers}
        peers["Torch-TensorRT"] = plain
        peers["Torch-TensorRT, graphs"] = lambda *given: with_its_cuda_graphs(plain(*given))
    return peers
