"""Stand-ins, while tracing, for library code that would fix sizes or stop on them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
)
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from blade_opt.capture.crops import guard_layout, is_crop, skipping_crops
from blade_opt.capture.detectors import wrapped_in_torchvision
from blade_opt.capture.pooling import max_pool1d
from blade_opt.capture.short_sizes import up_to_multiples, winner
from blade_opt.capture.transformer_layers import (
    encoder_layer,
    multi_head_attention,
    reading_masks_as_bools,
    trusting_the_hint,
    zeroing_padding,
)
from blade_opt.ir.nodes import tensors_in
from blade_opt.kernels.recurrent import packed_recurrent, recurrent

_MANY = 4099  # stands for a count that depends on data; large, and divisible by nothing


def _layers(kind: str) -> Callable[..., Any]:
    def layers(source: Tensor, *rest: Any) -> Any:
        if isinstance(rest[2], bool):
            op, counts = recurrent, ()
        else:  # a packed sequence, whose counts come first
            op, counts, rest = packed_recurrent, rest[:1], rest[1:]
        state, weights, has_biases, depth, dropout, training, *ways = rest
        if dropout and training:
            return NotImplemented
        states = list(state) if kind == "lstm" else [state]
        return tuple(op(kind, source, *counts, states, list(weights), has_biases, depth, *ways))

    return layers


def _lstm_cell(x: Tensor, state: Any, w_in: Tensor, w_hid: Tensor, *biases: Any) -> Any:
    gates = F.linear(x, w_in, biases[0]) + F.linear(state[0], w_hid, biases[1])
    enter, forget, fresh, leave = gates.chunk(4, 1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * fresh.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru_cell(x: Tensor, state: Tensor, w_in: Tensor, w_hid: Tensor, *biases: Any) -> Tensor:
    given, held = (
        F.linear(x, w_in, biases[0]).chunk(3, 1),
        F.linear(state, w_hid, biases[1]).chunk(3, 1),
    )
    reset, update = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    fresh = (given[2] + reset * held[2]).tanh()
    return fresh + update * (state - fresh)


_BY_NAME = {kind: _layers(kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_BY_NAME.update(lstm_cell=_lstm_cell, gru_cell=_gru_cell)
_BY_NAME["_transformer_encoder_layer_fwd"] = encoder_layer
_BY_NAME["_native_multi_head_attention"] = multi_head_attention
_SUBSTITUTES = {
    getattr(owner, name): function
    for name, function in _BY_NAME.items()
    for owner in (torch, torch.ops.aten)
}


_POOLS_IN_1D = (F.max_pool1d, torch.max_pool1d, torch.ops.aten.max_pool1d)
_PADS = (F.pad, torch.ops.aten.pad, torch.ops.aten.constant_pad_nd)
_CONTIGUOUS = (Tensor.contiguous, torch.ops.aten.contiguous)
_READ_STRIDES = (Tensor.is_contiguous, Tensor.stride, Tensor.storage_offset, Tensor.dim_order)


class _Substituting(TorchFunctionMode):
    def __init__(self) -> None:
        self.counts: set[sympy.Symbol] = set()  # the sizes so far that depend on data
        self.reads_strides = self.reseeds = False
        self._seed = torch.initial_seed()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_STRIDES:
            self.reads_strides = True
            guard_layout(args[0])  # now, since the graph may not hold this tensor
        self.reseeds |= torch.initial_seed() != self._seed
        family, result = getattr(func, "overloadpacket", func), NotImplemented
        if family in _POOLS_IN_1D:
            result = max_pool1d(*args, **(kwargs or {}))
        elif func in (torch.sym_max, torch.sym_min):
            result = winner(func, *args)
        elif family in _CONTIGUOUS and is_crop(args[0], detect_fake_mode()):
            with args[0].fake_mode.shape_env.suppress_guards():
                result = func(*args, **(kwargs or {}))
        elif family in _PADS and len(args) > 1:
            args = (args[0], up_to_multiples(args[0].shape, args[1]), *args[2:])
        elif family in _SUBSTITUTES and not kwargs:
            result = _SUBSTITUTES[family](*args)
        result = func(*args, **(kwargs or {})) if result is NotImplemented else result
        if isinstance(result, Tensor | tuple | list):
            self.counts.update(free_unbacked_symbols([t.shape for t in tensors_in(result)]))
        return result


def _assuming_many(env: ShapeEnv, counts: set[sympy.Symbol]) -> Any:
    """Takes a branch such as `if len(boxes) > 0` as for many, and asserts that in the graph.

    A call for which the assertion fails runs in Torch. If a sample does, the capture is dropped.
    """
    evaluate = env.evaluate_sym_node

    def assuming(node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            unknown = free_unbacked_symbols(node.expr)
            if node.pytype is not bool or not unknown <= counts:
                raise
            hints = {**env.backed_var_to_val, **dict.fromkeys(unknown, sympy.Integer(_MANY))}
            holds = bool(node.expr.xreplace(hints))
            env.guard_or_defer_runtime_assert(node.expr if holds else sympy.Not(node.expr), "many")
            return holds

    return mock.patch.object(env, "evaluate_sym_node", assuming)


def _symbolic_len(given: Any) -> Any:
    """Python's own `len` must return an int, which would fix the size."""
    return given.shape[0] if isinstance(given, FakeTensor) and given.dim() else len(given)


def _namespaces(module: nn.Module) -> list[dict[str, Any]]:
    """The globals of each file that defines a part of the model."""
    names = {type(each).__module__ for each in module.modules()}
    found = [
        sys.modules.get(name) for name in names if name.split(".")[0] not in ("torch", "blade_opt")
    ]
    return [vars(each) for each in found if each and "len" not in vars(each)]


def _wrapped() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Other threads meet these wrappers too, so each acts on fake tensors only."""
    yield nn.TransformerEncoder, "forward", zeroing_padding
    yield nn.TransformerEncoderLayer, "forward", reading_masks_as_bools
    yield nn.modules.transformer, "_detect_is_causal_mask", trusting_the_hint
    yield proxy_tensor, "_extract_tensor_metadata", partial(skipping_crops, detect_fake_mode())
    yield from wrapped_in_torchvision()


@contextmanager
def substitutes(module: nn.Module) -> Iterator[_Substituting]:
    fake_mode = detect_fake_mode()
    with ExitStack() as stack:
        mode = stack.enter_context(_Substituting())
        if fake_mode is not None and fake_mode.shape_env is not None:
            stack.enter_context(_assuming_many(fake_mode.shape_env, mode.counts))
        for owner, name, wrap in _wrapped():
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        for namespace in _namespaces(module):
            namespace["len"] = _symbolic_len
            stack.callback(namespace.pop, "len")
        yield mode
