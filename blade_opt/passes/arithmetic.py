"""How exact a graph's arithmetic is, which sets the default tolerance."""

import torch
from torch import fx

from blade_opt.compare import DEFAULT_TOLERANCE, TF32_TOLERANCE
from blade_opt.ir.nodes import aten, calls_in, op_name, packet, tensors_in, value

_PRODUCTS = {
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum),
    aten.scaled_dot_product_attention,
}


def tf32_use(graph: fx.Graph) -> list[bool]:
    """For each fp32 product on the GPU, whether Torch's settings allow TF32 in it."""
    allowed = []
    for node in calls_in(graph):
        fakes = tensors_in(value(node))
        if fakes and fakes[0].is_cuda and fakes[0].dtype == torch.float32:
            if "conv" in op_name(node):
                allowed.append(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
            elif packet(node) in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
                allowed.append(torch.backends.cudnn.rnn.fp32_precision == "tf32")  # type: ignore[attr-defined]
            elif packet(node) in _PRODUCTS:
                allowed.append(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return allowed


def error_floor(graph: fx.Graph) -> float:
    """The default tolerance of the coarsest arithmetic in the graph."""
    dtypes = {fake.dtype for node in graph.nodes for fake in tensors_in(value(node))}
    floors = [DEFAULT_TOLERANCE.get(dtype, 0.0) for dtype in dtypes]
    return max([*floors, TF32_TOLERANCE if any(tf32_use(graph)) else 0.0])
