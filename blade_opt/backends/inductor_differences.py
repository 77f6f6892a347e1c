"""Where Inductor differs from Torch on rare values, which a check on samples would miss."""

from typing import Any

import torch
from torch import fx

from blade_opt.backends.onnx.differences import DIVISIONS, UNCHECKED
from blade_opt.backends.onnx.resizing import LINEAR, linear_taps
from blade_opt.ir.nodes import arguments, aten, calls_in, families, packet, value

_INDEXING = families(
    "embedding index gather index_select index_put scatter scatter_add scatter_reduce index_add "
    "index_copy index_reduce"
)
_COUNTED = (aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor)
_UNFAITHFUL = families(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d multi_margin_loss "
    "multilabel_margin_loss native_batch_norm native_group_norm native_layer_norm "
    "std_mean var_mean"
)


def refusal(node: fx.Node, device: torch.device) -> str | None:
    op = packet(node)
    if op in UNCHECKED:
        return "a value out of range must raise"
    unmended = op in LINEAR and value(node).dtype == torch.float64
    if op in _UNFAITHFUL or unmended or (op is aten.remainder and _may_divide_by_infinity(node)):
        return "it would treat NaN or infinity differently"
    if device.type == "cpu":  # there a failed check inside a kernel ends the process
        if op in _INDEXING or node.target in _COUNTED:
            return "an index out of range must raise"
        if op in DIVISIONS and not value(node).is_floating_point():
            return "an integer division by zero must raise"
    return None


def _may_divide_by_infinity(node: fx.Node) -> bool:
    divisor = value(node.args[1])
    return isinstance(divisor, torch.Tensor) and divisor.is_floating_point()


def mend(graph: fx.Graph) -> None:
    """Inductor's own linear resizing subtracts neighbours, which turns an infinity into NaN."""
    for node in calls_in(graph):
        if packet(node) in LINEAR:
            given: Any = (node.target, arguments(node))
            node.target, node.args, node.kwargs = _resized, given, {}


def _resized(op: Any, given: dict[str, Any]) -> torch.Tensor:
    """Reads each corner straight from the image, which compiles to one pass."""
    image, plain = next(iter(given.values())), op(*given.values())
    if not image.is_floating_point() or image.dtype == torch.float64:
        return plain
    taps = linear_taps({**given, "output_size": plain.shape[2:]})  # as Torch rounds it

    def blended(*at: torch.Tensor) -> torch.Tensor:
        if len(at) == len(taps):
            return aten._unsafe_index(image, [None, None, *at]).float()
        each = taps[len(at)]
        near, far = (blended(*at, i.view_as(each.share)) for i in (each.near, each.far))
        return each.blend(near, far)

    return blended().to(image.dtype) if taps else image.clone()
