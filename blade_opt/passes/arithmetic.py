"""How exact a graph's arithmetic is, which sets the default tolerance."""

from typing import Any

import torch
from torch import fx

from blade_opt.compare import EIGHT_BIT_TOLERANCE, TF32_TOLERANCE, Tolerance
from blade_opt.ir.nodes import calls_in, op_name, tensors_in, value
from blade_opt.shape_infer.watching import TIE_SENSITIVE

_PRODUCTS = {
    *(
        "linear",
        "matmul",
        "mm",
        "bmm",
        "mv",
        "dot",
        "addmm",
        "addmv",
        "addbmm",
        "baddbmm",
        "einsum",
    ),
    *("tensordot", "inner", "bilinear", "scaled_dot_product_attention"),
}


def allows_tf32(node: fx.Node) -> bool | None:
    """Whether Torch's settings allow TF32 in the node; None unless it is an fp32 GPU product."""
    fakes, name = tensors_in(value(node)), op_name(node).partition("::")[2]
    if not fakes or not fakes[0].is_cuda or fakes[0].dtype != torch.float32:
        return None
    cudnn: Any = torch.backends.cudnn
    if "conv" in name:
        return cudnn.conv.fp32_precision == "tf32"
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return cudnn.rnn.fp32_precision == "tf32"
    return torch.backends.cuda.matmul.fp32_precision == "tf32" if name in _PRODUCTS else None


def tf32_use(graph: fx.Graph) -> list[bool]:
    return [allowed for allowed in map(allows_tf32, calls_in(graph)) if allowed is not None]


def is_tie_sensitive(node: fx.Node) -> bool:
    """Whether the node picks among floats by order or threshold."""
    floats = (fake.is_floating_point() for fake in tensors_in(value(node.all_input_nodes)))
    return op_name(node) in TIE_SENSITIVE and any(floats)


def after_ties(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that a near-tie can change."""
    shaky: set[fx.Node] = set()
    for node in calls_in(graph):
        if is_tie_sensitive(node) or shaky.intersection(node.all_input_nodes):
            shaky.add(node)
    return shaky


def error_floor(graph: fx.Graph) -> float:
    """The default tolerance of the coarsest arithmetic in the graph."""
    dtypes = {fake.dtype for node in graph.nodes for fake in tensors_in(value(node))}
    floors = [Tolerance().limit(dtype) for dtype in dtypes]
    floors += [EIGHT_BIT_TOLERANCE for node in calls_in(graph) if node.meta.get("eight_bits")]
    return max([*floors, TF32_TOLERANCE if any(tf32_use(graph)) else 0.0])
