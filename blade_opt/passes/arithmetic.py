"""How exact a graph's arithmetic is, which sets the default tolerance."""

import torch
from torch import fx

from blade_opt.compare import EIGHT_BIT_TOLERANCE, TF32_TOLERANCE, Tolerance
from blade_opt.ir.nodes import aten, calls_in, op_name, packet, tensors_in, value
from blade_opt.shape_infer.watching import TIE_SENSITIVE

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
            elif op_name(node).removeprefix("aten::") in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                allowed.append(torch.backends.cudnn.rnn.fp32_precision == "tf32")  # type: ignore[attr-defined]
            elif packet(node) in _PRODUCTS:
                allowed.append(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return allowed


def after_ties(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that pick among floats by order or threshold, and all that follow from them."""
    shaky: set[fx.Node] = set()
    for node in calls_in(graph):
        on_floats = any(t.is_floating_point() for t in tensors_in(value(node.all_input_nodes)))
        if (op_name(node) in TIE_SENSITIVE and on_floats) or shaky.intersection(
            node.all_input_nodes
        ):
            shaky.add(node)
    return shaky


def error_floor(graph: fx.Graph) -> float:
    """The default tolerance of the coarsest arithmetic in the graph."""
    dtypes = {fake.dtype for node in graph.nodes for fake in tensors_in(value(node))}
    floors = [Tolerance().limit(dtype) for dtype in dtypes]
    floors += [EIGHT_BIT_TOLERANCE for node in calls_in(graph) if node.meta.get("eight_bits")]
    return max([*floors, TF32_TOLERANCE if any(tf32_use(graph)) else 0.0])
