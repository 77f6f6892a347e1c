"""Where ONNX backends differ from Torch on rare values, which a check on samples would miss.

Each difference has a rewrite that removes it, a refusal that keeps the op in Torch, or a guard
(see `nan_guard.py`), and a case in tests/test_known_differences.py.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from blade_opt.backends.onnx.dialect import Dialect
from blade_opt.backends.onnx.resizing import (
    LINEAR,
    NEAREST,
    linear_by_index,
    nearest_by_index,
    refuse_rounded_scales,
    refuse_varying_windows,
)
from blade_opt.ir.nodes import arguments, aten, families, is_constant, packet, tensors_in, value

Rewrite = Callable[[Any, dict[str, Any]], Any]
_UNFAITHFUL = families(
    "topk sort argsort msort scatter_reduce aminmax adaptive_max_pool1d adaptive_max_pool2d "
    "adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d floor_divide remainder atan2 "
    "arctan2 angle heaviside var_mean std_mean cosine_similarity logcumsumexp trace diag norm "
    "fmax fmin margin_ranking_loss multi_margin_loss multilabel_margin_loss binary_cross_entropy"
)
_TAKE_AN_INDEX = families("gather index_select scatter scatter_add scatter_reduce index_copy")
_TAKE_A_CLASS = families("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward")
UNCHECKED = families("binary_cross_entropy max_unpool2d max_unpool3d")
_MEAN_POOLS = families("avg_pool1d avg_pool2d avg_pool3d")
_NEAREST_REFLECTED = (1, 2)  # as `grid_sampler` numbers its modes
DIVISIONS = (aten.floor_divide, aten.remainder, aten.fmod, aten.div)


def _call(op: Any, given: dict[str, Any]) -> Any:
    declared = op._schema.arguments
    keywords = {each.name: given[each.name] for each in declared if each.kwarg_only}
    return op(*(given[each.name] for each in declared if not each.kwarg_only), **keywords)


def _rejecting_negative(index: str) -> Rewrite:
    """ONNX counts a negative index from the end. Send it past the end, where it is an error."""

    def rewrite(op: Any, given: dict[str, Any]) -> Any:
        places, beyond = given[index], torch.iinfo(torch.int32).max
        if places.is_floating_point():  # a loss's target may hold probabilities
            return NotImplemented
        wrong = places < 0
        wrong = wrong & (places != given["ignore_index"]) if "ignore_index" in given else wrong
        return _call(op, {**given, index: places.masked_fill(wrong, beyond)})

    return rewrite


def _exact_integer_sum(op: Any, given: dict[str, Any]) -> Any:
    """ONNX Runtime sums integers in floating point, but its running sum is exact."""
    source = given["self"]
    if source.is_floating_point() or source.dtype == torch.bool or given["dtype"] is not None:
        return NotImplemented
    total = source.long()
    dims = [dim % source.dim() for dim in given.get("dim") or range(source.dim()) if source.dim()]
    for dim in sorted(dims, reverse=True):
        total = total.cumsum(dim).select(dim, -1)
        total = total.unsqueeze(dim) if given.get("keepdim") else total
    return total


def _floored_integers(op: Any, given: dict[str, Any]) -> Any:
    """ONNX divides integers toward zero, and the exporter goes through floats to floor."""
    source, divisor = given["self"], given["other"]
    floors = op.overloadpacket is not aten.div or given.get("rounding_mode") == "floor"
    if not floors or torch.result_type(source, divisor).is_floating_point:
        return NotImplemented
    toward_zero = torch.div(source, divisor, rounding_mode="trunc")
    rest = source - toward_zero * divisor
    over = ((rest != 0) & ((rest < 0) != (divisor < 0))).to(rest.dtype)
    return rest + over * divisor if op.overloadpacket is aten.remainder else toward_zero - over


def _truncated_remainder(op: Any, given: dict[str, Any]) -> Any:
    source, divisor = given["self"], given["other"]
    if torch.result_type(source, divisor).is_floating_point:
        return NotImplemented
    return source - torch.div(source, divisor, rounding_mode="trunc") * divisor


def _over_all_dims(op: Any, given: dict[str, Any]) -> Any:
    if given["dim"] or not given["self"].dim():
        return NotImplemented
    return _call(op, {**given, "dim": list(range(given["self"].dim()))})


def _masked_assignment(op: Any, given: dict[str, Any]) -> Any:
    """`x[mask] = number` is a choice between two values, whose size does not depend on data."""
    target, indices, filling = given["self"], given["indices"], given["values"]
    if len(indices) != 1 or indices[0].dtype != torch.bool or filling.dim() or given["accumulate"]:
        return NotImplemented
    mask = indices[0][(..., *[None] * (target.dim() - indices[0].dim()))]
    return torch.where(mask, filling.to(target.dtype), target)


def _reduced_with_nan(op: Any, given: dict[str, Any]) -> Any:
    """Torch's extreme is NaN, at the first NaN's index, where TensorRT passes over it."""
    source, family = given["self"], op.overloadpacket
    if family in (aten.amax, aten.amin):
        given["dim"] = given["dim"] or list(range(source.dim()))
    if not source.is_floating_point() or not source.dim():
        return _call(op, given)
    if "other" in given:
        return torch.where(source.isnan() | given["other"].isnan(), torch.nan, _call(op, given))
    marks, made = source.isnan().to(source.dtype), _call(op, given)
    dim, keepdim = given.get("dim"), given.get("keepdim", False)
    spoiled = marks.amax(list(range(source.dim())) if dim is None else dim, keepdim) > 0
    if family in (aten.argmax, aten.argmin):
        return torch.where(spoiled, marks.argmax(dim, keepdim), made)
    if isinstance(made, torch.Tensor):
        return torch.where(spoiled, torch.nan, made)
    return (
        torch.where(spoiled, torch.nan, made[0]),
        torch.where(spoiled, marks.argmax(dim, keepdim), made[1]),
    )


def _pooled_with_nan(op: Any, given: dict[str, Any]) -> Any:
    source = given["self"]
    if not source.is_floating_point():
        return NotImplemented
    spoiled = _call(op, {**given, "self": source.isnan().to(source.dtype)}) > 0
    return torch.where(spoiled, torch.nan, _call(op, given))


def _clamped_on_one_side(op: Any, given: dict[str, Any]) -> Any:
    """ONNX takes the largest finite number for a missing bound, which clamps an infinity."""
    source, low, high = given["self"], given.get("min"), given.get("max")
    if not source.is_floating_point() or (low is None) == (high is None):
        return NotImplemented
    bound: Any = high if low is None else low
    if isinstance(bound, torch.Tensor):
        return (torch.minimum if low is None else torch.maximum)(source, bound)
    return torch.where(source > bound if low is None else source < bound, bound, source)


def _mean_of_what_is_there(op: Any, given: dict[str, Any]) -> Any:
    """Torch never counts what a window has beyond the padding. TensorRT counts all or nothing."""
    if not (given["ceil_mode"] and given["count_include_pad"]) or given.get("divisor_override"):
        return NotImplemented
    return _call(op, {**given, "count_include_pad": False})


def _refuse_counted_overhang(node: fx.Node) -> str | None:
    given = arguments(node) if packet(node) in _MEAN_POOLS else {}
    counts = given.get("ceil_mode") and given["count_include_pad"] and any(given["padding"])
    return "it would count what a window has beyond the padding" if counts else None


def _sign_by_comparing(op: Any, given: dict[str, Any]) -> Any:
    source = given["self"]
    if not source.is_floating_point():
        return NotImplemented
    return (source > 0).to(source.dtype) - (source < 0).to(source.dtype)


def _angle_by_quadrant(op: Any, given: dict[str, Any]) -> Any:
    """The exporter's form gives -pi for a zero `y`, and ignores the sign of a zero."""
    dtype = torch.result_type(given["self"], given["other"])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    y, x = given["self"].to(dtype), given["other"].to(dtype)
    angle = torch.where(y == 0, y, torch.atan(y / x))
    turned = torch.where(1 / y < 0, angle - math.pi, angle + math.pi)
    return torch.where(1 / x < 0, turned, angle)


def _sign_of_zero_too(op: Any, given: dict[str, Any]) -> Any:
    source = given["self"]
    return (source < 0) | (1 / source < 0) if source.is_floating_point() else NotImplemented


def _angle_of_minus_zero(op: Any, given: dict[str, Any]) -> Any:
    """It is pi from Torch 2.16 on, and zero in the exporter's form."""
    source = given["self"]
    if not source.is_floating_point() or torch.__version__ < "2.16":
        return NotImplemented
    return _sign_of_zero_too(op, given).to(source.dtype) * math.pi


def _refuse_unchecked(node: fx.Node) -> str | None:
    into_scalar = packet(node) in _TAKE_AN_INDEX and not value(node.args[0]).dim()
    checks = into_scalar or packet(node) in UNCHECKED
    return "a value out of range must raise" if checks else None


def _refuse_reflected_nearest(node: fx.Node) -> str | None:
    samplers = (aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
    differs = packet(node) in samplers and node.args[2:4] == _NEAREST_REFLECTED
    return "it would round before it reflects" if differs else None


def _refuse_unfaithful(node: fx.Node) -> str | None:
    floats = any(fake.is_floating_point() for fake in tensors_in(value(node.all_input_nodes)))
    if packet(node) is aten.linalg_vector_norm:
        differs = arguments(node)["ord"] not in (1, 2)
    else:
        differs = packet(node) in _UNFAITHFUL or bool(node.kwargs.get("rounding_mode"))
    return "it would treat NaN or infinity differently" if differs and floats else None


def _refuse_integer_arithmetic(node: fx.Node) -> str | None:
    fakes = tensors_in(value(node))
    if not fakes or fakes[0].is_floating_point() or fakes[0].dtype == torch.bool:
        return None
    if packet(node) in DIVISIONS:
        divisor: Any = node.args[1]
        if is_constant(divisor):
            divisor = divisor.meta["tensor"].all().item()
        elif isinstance(value(divisor), torch.SymInt):
            return None
        if isinstance(divisor, fx.Node) or not divisor:
            return "an integer division by zero must raise"
    inexact = families("prod pow square mm bmm matmul linspace logspace")
    return "its integers would pass through floats" if packet(node) in inexact else None


def _refuse_racy_scatter(node: fx.Node) -> str | None:
    if packet(node) is aten.index_put and arguments(node)["accumulate"]:
        return "repeated indices would be added by threads that race"
    return None


def _refuse_overflowing(node: fx.Node) -> str | None:
    return "its ONNX form overflows from 9.4 on" if packet(node) is aten.special_erfcx else None


def _refuse_training(node: fx.Node) -> str | None:
    norms = (aten.batch_norm, aten.native_batch_norm, aten.instance_norm)
    given = arguments(node) if packet(node) in norms else {}
    updates = given.get("training") or given.get("use_input_stats")
    return "it updates running statistics" if updates and given["running_mean"] else None


_COMMON_REWRITES: dict[Any, Rewrite] = {
    **dict.fromkeys((aten.floor_divide, aten.remainder, aten.div), _floored_integers),
    **dict.fromkeys((aten.amax, aten.amin), _over_all_dims),
    aten.fmod: _truncated_remainder,
    **dict.fromkeys((aten.atan2, aten.arctan2), _angle_by_quadrant),
    **dict.fromkeys(NEAREST, nearest_by_index),
    aten.signbit: _sign_of_zero_too,
    aten.index_put: _masked_assignment,
}
_COMMON_REFUSALS = (
    _refuse_integer_arithmetic,
    _refuse_racy_scatter,
    _refuse_overflowing,
    _refuse_training,
    _refuse_reflected_nearest,
    refuse_rounded_scales,
    refuse_varying_windows,
)
# Nested graphs can crash ONNX Runtime as it loads them, and the transforms differ between opsets.
_COMMON_BANS = frozenset({"Loop", "If", "Scan", "SequenceMap", "DFT", "STFT"})
_COMMON_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}
)

ONNX_RUNTIME = Dialect(
    opset=21,
    dtypes=_COMMON_DTYPES | {torch.float64, torch.int16},
    rewrites={
        **_COMMON_REWRITES,
        aten.embedding: _rejecting_negative("indices"),
        **dict.fromkeys(_TAKE_AN_INDEX, _rejecting_negative("index")),
        **dict.fromkeys(_TAKE_A_CLASS, _rejecting_negative("target")),
        aten.sum: _exact_integer_sum,
        aten.angle: _angle_of_minus_zero,
    },
    refusals=(*_COMMON_REFUSALS, _refuse_unchecked),
    banned_ops=_COMMON_BANS,
    fused_attention=False,
)

TENSORRT = Dialect(
    opset=23,
    dtypes=_COMMON_DTYPES | {torch.bfloat16},
    rewrites={
        **_COMMON_REWRITES,
        **dict.fromkeys(
            families("amax amin max min argmax argmin maximum minimum"), _reduced_with_nan
        ),
        **dict.fromkeys(families("max_pool1d max_pool2d max_pool3d"), _pooled_with_nan),
        **dict.fromkeys(_MEAN_POOLS, _mean_of_what_is_there),
        **dict.fromkeys(families("clamp clip clamp_min clamp_max"), _clamped_on_one_side),
        **dict.fromkeys(LINEAR, linear_by_index),
        aten.sign: _sign_by_comparing,
    },
    refusals=(*_COMMON_REFUSALS, _refuse_unfaithful, _refuse_counted_overhang),
    # Each of these makes TensorRT wait for the GPU, which a CUDA graph cannot do.
    banned_ops=_COMMON_BANS | {"NonZero", "Compress"},
    fused_attention=True,
    rounds_every_step=True,
)
