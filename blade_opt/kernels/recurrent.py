"""LSTM, GRU and plain RNN as one op. Tracing Torch's own would fix the batch and the length."""

from typing import Any

import torch
from torch import Tensor

from blade_opt.kernels.registry import define


def _recurrent(kind: str, source: Tensor, state: list[Tensor], *rest: Any) -> list[Tensor]:
    weights, has_biases, layers, bidirectional, batch_first = rest
    options = (has_biases, layers, 0.0, False, bidirectional, batch_first)
    given = [each.contiguous() for each in state]
    return list(
        getattr(torch, kind)(source, given if kind == "lstm" else given[0], weights, *options)
    )


def _fake(kind: str, source: Tensor, state: list[Tensor], *rest: Any) -> list[Tensor]:
    bidirectional, batch_first = rest[-2:]
    steps = source.transpose(0, 1) if batch_first else source
    out = source.new_empty((*steps.shape[:2], state[0].shape[-1] * (1 + bidirectional)))
    return [out.transpose(0, 1) if batch_first else out, *(s.new_empty(s.shape) for s in state)]


recurrent = define(
    "recurrent(str kind, Tensor source, Tensor[] state, Tensor[] weights, bool has_biases, "
    "int layers, bool bidirectional, bool batch_first) -> Tensor[]",
    _recurrent,
    _fake,
)


def _packed(kind: str, source: Tensor, counts: Tensor, state: list[Tensor], *rest: Any) -> Any:
    weights, has_biases, layers, bidirectional = rest
    given = [each.contiguous() for each in state]
    options = (weights, has_biases, layers, 0.0, False, bidirectional)
    return list(
        getattr(torch, kind)(source, counts, given if kind == "lstm" else given[0], *options)
    )


def _fake_packed(kind: str, source: Tensor, counts: Tensor, state: list[Tensor], *rest: Any) -> Any:
    out = source.new_empty((source.shape[0], state[0].shape[-1] * (1 + rest[-1])))
    return [out, *(each.new_empty(each.shape) for each in state)]


# On a packed sequence, whose `counts` say how many rows each step has.
packed_recurrent = define(
    "packed_recurrent(str kind, Tensor source, Tensor counts, Tensor[] state, Tensor[] weights, "
    "bool has_biases, int layers, bool bidirectional) -> Tensor[]",
    _packed,
    _fake_packed,
)
RECURRENT = (recurrent, packed_recurrent)
