"""Conversions of the ops in the `blade_opt` namespace."""

from typing import Any

import torch
from torch import fx

from blade_opt.backends.onnx.dialect import ConversionError
from blade_opt.backends.onnx.ops import converts, onnx_dtype
from blade_opt.ir.nodes import arguments, value
from blade_opt.kernels.products import int8_linear
from blade_opt.kernels.recurrent import packed_recurrent, recurrent
from blade_opt.passes.fusion.matching import constants

_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn_tanh": [0], "rnn_relu": [0]}


@converts(int8_linear)
def _int8_linear(to: Any, node: fx.Node, source: Any, *rest: Any) -> Any:
    steps, weight, scales, bias = constants(*node.args[1:])  # type: ignore[misc]
    middle = to.scalar(128, torch.uint8)  # the fast kernels take unsigned inputs
    scaled = to.op.Mul(source, to.weight(1 / steps))
    narrow = to.op.QuantizeLinear(scaled, to.scalar(1.0, torch.float32), middle)
    product = to.op.MatMulInteger(narrow, to.weight(weight.t()), middle)
    wide = to.op.Mul(to.op.Cast(product, to=onnx_dtype(torch.float32)), to.weight(scales))
    return to.op.Add(wide, to.weight(bias))


@converts(recurrent)
def _recurrent(to: Any, node: fx.Node, kind: str, source: Any, state: Any, *rest: Any) -> Any:
    if not arguments(node)["batch_first"]:
        return _layers(to, node, source, state)
    steps, *finals = _layers(to, node, to.op.Transpose(source, perm=[1, 0, 2]), state)
    return [to.op.Transpose(steps, perm=[1, 0, 2]), *finals]


@converts(packed_recurrent)
def _packed_recurrent(
    to: Any, node: fx.Node, kind: str, source: Any, counts: Any, state: Any, *rest: Any
) -> Any:
    """ONNX takes padded steps, and each row's length."""
    op, zero = to.op, to.scalar(0, torch.int64)
    rows = op.Range(0, op.Gather(op.Shape(state[0]), 1), 1)
    present = op.Less(rows, op.Unsqueeze(counts, [1]))
    starts = op.Unsqueeze(op.CumSum(counts, zero, exclusive=1), [1])
    padded = op.Gather(source, op.Where(present, op.Add(starts, rows), zero))
    lengths = op.ReduceSum(op.Cast(present, to=onnx_dtype(torch.int32)), [0], keepdims=0)
    steps, *finals = _layers(to, node, padded, state, lengths)
    return [op.Compress(op.Flatten(steps, axis=2), op.Reshape(present, [-1]), axis=0), *finals]


def _layers(to: Any, node: fx.Node, steps: Any, state: Any, lengths: Any = None) -> list[Any]:
    given = arguments(node)
    kind = given["kind"]
    weights, ways = constants(*given["weights"]), 1 + given["bidirectional"]
    per_way = 2 + 2 * given["has_biases"]
    if weights is None or len(weights) != per_way * ways * given["layers"]:
        raise ConversionError("ONNX has no recurrent layer with projections or changing weights")
    hidden = value(given["state"][0]).shape[-1]
    options: dict[str, Any] = {"hidden_size": hidden}
    options["direction"] = "bidirectional" if ways == 2 else "forward"
    options.update({"gru": {"linear_before_reset": 1}}.get(kind, {}))
    options.update({"activations": ["Relu"] * ways} if kind == "rnn_relu" else {})
    layer_op = {"lstm": to.op.LSTM, "gru": to.op.GRU}.get(kind, to.op.RNN)
    finals = []
    for layer in range(given["layers"]):
        own = weights[layer * ways * per_way :][: ways * per_way]
        gates = [w.unflatten(0, (-1, hidden))[_GATE_ORDER[kind]].flatten(0, 1) for w in own]
        stacked = [torch.stack(gates[index::per_way]) for index in range(per_way)]
        bias = to.weight(torch.cat(stacked[2:], 1)) if given["has_biases"] else None
        first = [to.op.Slice(each, [layer * ways], [(layer + 1) * ways], [0]) for each in state]
        steps, *last = layer_op(
            steps, *map(to.weight, stacked[:2]), bias, lengths, *first, **options
        )
        steps = to.op.Reshape(to.op.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, ways * hidden])
        finals.append(last)
    return [steps, *(to.op.Concat(*each, axis=0) for each in zip(*finals))]
