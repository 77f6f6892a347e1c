"""Conversions written here, where the exporter's are slower to run or lose Torch's meaning."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype as onnx_dtype

from blade_opt.backends.onnx.dialect import ConversionError
from blade_opt.ir.nodes import arguments, aten, families, is_constant, packet, value
from blade_opt.passes.masked_score import masked_score

__all__ = ["OWN_CONVERSIONS", "converts", "onnx_dtype"]

# Each takes the converter, the node and its converted arguments, and may return NotImplemented.
OWN_CONVERSIONS: dict[Any, Callable[..., Any]] = {}


_COPIES = families("clone contiguous to reshape transpose permute unflatten unsqueeze expand")
_ARITHMETIC = {aten.add: "Add", aten.sub: "Sub", aten.rsub: "Sub", aten.mul: "Mul", aten.div: "Div"}


def converts(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OWN_CONVERSIONS.update(dict.fromkeys(targets, function))
        return function

    return register


@converts(aten.linear.default)
def _linear(to: Any, node: fx.Node, source: Any, weight: Any, bias: Any = None) -> Any:
    held: Any = node.args[1]
    if not is_constant(held) or value(held).dim() != 2:
        return NotImplemented
    product = to.op.MatMul(source, to.weight(held.meta["tensor"].t()))
    return product if bias is None else to.op.Add(product, bias)


@converts(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)
def _convolution(
    to: Any, node: fx.Node, source: Any, weight: Any, bias: Any = None, *_: Any
) -> Any:
    """The exporter computes a missing bias in the graph, where a backend expects a constant."""
    given, rank = arguments(node), value(node.args[1]).dim()
    sides = [given[key] or [1] for key in ("stride", "dilation")] + [given["padding"] or [0]]
    if given.get("transposed") or value(node).dim() != rank or node.kwargs:
        return NotImplemented
    if not all(type(number) is int for each in sides for number in each):
        return NotImplemented
    strides, dilations, pads = (list(each) * ((rank - 2) // len(each)) for each in sides)
    return to.op.Conv(
        source,
        weight,
        bias,
        strides=strides,
        dilations=dilations,
        pads=pads * 2,
        group=given["groups"],
    )


def _operands(to: Any, node: fx.Node, *given: Any) -> list[Any]:
    dtype = value(node).dtype
    return [to.scalar(x, dtype) if isinstance(x, int | float) else to.cast(x, dtype) for x in given]


@converts(*(getattr(op, form) for op in _ARITHMETIC for form in ("Tensor", "Scalar")))
def _arithmetic(to: Any, node: fx.Node, source: Any, other: Any, alpha: Any = 1) -> Any:
    if value(node).dtype == torch.bool:
        return NotImplemented
    source, other, factor = _operands(to, node, source, other, alpha)
    source, other = (other, source) if packet(node) is aten.rsub else (source, other)
    scaled = other if isinstance(alpha, int | float) and alpha == 1 else to.op.Mul(other, factor)
    return getattr(to.op, _ARITHMETIC[packet(node)])(source, scaled)


@converts(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide_integers(to: Any, node: fx.Node, source: Any, other: Any, rounding_mode: Any) -> Any:
    if rounding_mode != "trunc" or value(node).is_floating_point():
        return NotImplemented
    return to.op.Div(*_operands(to, node, source, other))


@converts(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def _where(to: Any, node: fx.Node, condition: Any, *choices: Any) -> Any:
    chosen, other = _operands(to, node, *choices)
    if value(node).dtype != torch.bool:
        return to.op.Where(condition, chosen, other)
    return to.op.Or(to.op.And(condition, chosen), to.op.And(to.op.Not(condition), other))


@converts(aten.sym_numel.default)
def _count(to: Any, node: fx.Node, source: Any) -> Any:
    return to.op.ReduceProd(to.op.Shape(source), keepdims=0)


@converts(aten.to.dtype)
def _cast(to: Any, node: fx.Node, source: Any, *rest: Any, **options: Any) -> Any:
    return to.op.Cast(source, to=onnx_dtype(value(node).dtype))


@converts(aten.contiguous.default, aten.clone.default)
def _copy(to: Any, node: fx.Node, source: Any, **options: Any) -> Any:
    return source


@converts(aten.copy.default)
def _overwrite(to: Any, node: fx.Node, target: Any, source: Any, *rest: Any) -> Any:
    shape, [filling] = to.op.Shape(target), _operands(to, node, source)
    return to.op.Reshape(to.op.Expand(filling, shape), shape)


@converts(
    aten.split.Tensor, aten.unsafe_split.Tensor, aten.chunk.default, aten.split_with_sizes.default
)
def _split(to: Any, node: fx.Node, source: Any, sizes: Any, dim: int = 0) -> Any:
    """As slices, since backends lack ONNX's sequences."""
    lengths = [part.shape[dim] for part in value(node)]
    if not all(isinstance(length, int) for length in lengths):
        if isinstance(sizes, list):
            lengths = sizes
        elif packet(node) is not aten.chunk:
            lengths = [sizes] * len(lengths)
        else:
            whole = to.op.Squeeze(to.op.Shape(source, start=dim, end=dim + 1 or None))
            lengths = [to.op.Div(to.op.Add(whole, sizes - 1), sizes)] * len(lengths)
    parts, start = [], 0
    for length in lengths:
        end = start + length if isinstance(start + length, int) else to.op.Add(start, length)
        parts.append(to.op.Slice(source, [start], [end], [dim]))
        start = end
    return parts


@converts(aten.unbind.int)
def _unbind(to: Any, node: fx.Node, source: Any, dim: int = 0) -> Any:
    return [to.op.Gather(source, index, axis=dim) for index in range(len(value(node)))]


@converts(operator.floordiv)
def _floor_divide_sizes(to: Any, node: fx.Node, size: Any, divisor: Any) -> Any:
    # ONNX rounds toward zero, which differs for negative sizes such as in -(-n // k).
    return to.op.Div(to.op.Sub(size, _remainder_of_sizes(to, node, size, divisor)), divisor)


@converts(operator.mod)
def _remainder_of_sizes(to: Any, node: fx.Node, size: Any, divisor: Any) -> Any:
    def truncated(given: Any) -> Any:
        return to.op.Sub(given, to.op.Mul(to.op.Div(given, divisor), divisor))

    return truncated(to.op.Add(truncated(size), divisor))


@converts(aten.scaled_dot_product_attention.default)
def _attention(to: Any, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    given = {**arguments(node), **dict(zip(arguments(node), args)), **kwargs}
    query, key, values = given["query"], given["key"], given["value"]
    fakes = value(list(node.args[:3]))
    width, dtype = fakes[0].shape[-1], fakes[0].dtype
    if given["enable_gqa"] and fakes[0].shape[-3] != fakes[1].shape[-3]:
        key, values = (_repeat_heads(to, each, fakes) for each in (key, values))
    if given["scale"] is None and not isinstance(width, int):
        raise ConversionError("attention whose width varies needs a scale")
    scale = 1 / math.sqrt(width) if given["scale"] is None else given["scale"]
    bias, live = (
        _bias(to, given["attn_mask"], node) if given["attn_mask"] is not None else (None,) * 2
    )
    # TensorRT for RTX 1.4 ends the process if its fused kernel gets one tensor for both.
    distinct = _copied_from(node.args[0]) is not _copied_from(node.args[1])
    if to.dialect.fused_attention and distinct and _suits_fused_kernel(fakes):
        fused = to.op.Attention(query, key, values, bias, is_causal=given["is_causal"], scale=scale)
        result = fused[0]
    else:
        order = list(range(fakes[1].dim()))
        order[-2:] = order[-1], order[-2]
        # Scaling first keeps the products of half-precision values finite.
        scaled = to.op.Mul(query, to.scalar(scale, dtype))
        scores = to.op.MatMul(scaled, to.op.Transpose(key, perm=order))
        if given["is_causal"]:
            bias = _causal_bias(to, scores, dtype)
        scores = scores if bias is None else to.op.Add(scores, bias)
        result = to.op.MatMul(to.op.Softmax(scores, axis=-1), values)
    return result if live is None else to.op.Mul(result, live)


def _copied_from(node: Any) -> fx.Node:
    """Through all that a backend might see through."""
    scaled = packet(node) in (aten.mul, aten.div) and len(node.all_input_nodes) == 1
    return _copied_from(node.all_input_nodes[0]) if scaled or packet(node) in _COPIES else node


def _suits_fused_kernel(fakes: list[torch.Tensor]) -> bool:
    widths = {str(fake.shape[-1]) for fake in fakes}
    batches = {str(fake.shape[0]) for fake in fakes}
    halves = all(fake.dim() == 4 and fake.dtype.itemsize == 2 for fake in fakes)
    return halves and len(batches) == 1 and widths in ({"32"}, {"64"}, {"128"})


def _repeat_heads(to: Any, given: Any, fakes: list[torch.Tensor]) -> Any:
    heads, shared = fakes[0].shape[-3], fakes[1].shape[-3]
    return to.op.Gather(given, [head * shared // heads for head in range(heads)], axis=-3)


def _bias(to: Any, mask: Any, node: fx.Node) -> tuple[Any, Any]:
    """The mask as a term to add, and a factor that zeroes fully masked rows, as Torch does."""
    dtype, is_bool = value(node).dtype, mask.dtype == onnx_dtype(torch.bool)
    if mask not in to.shared and is_bool and (low := masked_score(node)) > -math.inf:
        to.shared[mask] = (to.op.Where(mask, to.scalar(0, dtype), to.scalar(low, dtype)), None)
    if mask not in to.shared:
        zero, never = to.scalar(0, dtype), to.scalar(-math.inf, dtype)
        added = to.op.Where(mask, zero, never) if is_bool else to.cast(mask, dtype)
        dead = to.op.Equal(to.op.ReduceMax(added, [-1]), never)
        live = to.op.Where(dead, zero, to.scalar(1, dtype))
        to.shared[mask] = (to.op.Where(dead, zero, added), live)
    return to.shared[mask]


def _causal_bias(to: Any, scores: Any, dtype: torch.dtype) -> Any:
    shape = to.op.Shape(scores)
    rows, columns = (to.op.Range(0, to.op.Gather(shape, axis), 1) for axis in (-2, -1))
    allowed = to.op.GreaterOrEqual(to.op.Unsqueeze(rows, [1]), columns)
    return to.op.Where(allowed, to.scalar(0, dtype), to.scalar(-math.inf, dtype))
