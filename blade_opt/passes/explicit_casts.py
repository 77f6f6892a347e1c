"""Spells out the casts that autocast made while tracing, so that the graph runs without it."""

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx.node import map_arg

from blade_opt.ir.nodes import aten, calls_in, emit, reads_data, tensors_in, value


def make_casts_explicit(graph: fx.Graph) -> None:
    """Every autocast rule casts an op's float inputs to one dtype, which its result then has."""
    for node in list(calls_in(graph)):
        traced = tensors_in(value(node))
        if not isinstance(node.target, OpOverload) or not traced or reads_data(node):
            continue
        if traced[0].is_floating_point() and _dtype_without_autocast(node) != traced[0].dtype:
            _cast_inputs(node, traced[0].dtype)


def _dtype_without_autocast(node: fx.Node) -> torch.dtype | None:
    inputs = tensors_in(value(node.all_input_nodes))
    name = node.target._schema.name  # type: ignore[union-attr]
    key = "AutocastCUDA" if inputs and inputs[0].is_cuda else "AutocastCPU"
    overload = node.target.name()  # type: ignore[union-attr]
    if not inputs or not torch._C._dispatch_has_kernel_for_dispatch_key(overload, key):
        return tensors_in(value(node))[0].dtype
    dtypes = {tensor.dtype for tensor in inputs if tensor.is_floating_point()}
    if len(dtypes) > 1 and "norm" not in name:
        return None
    with detect_fake_mode(inputs):  # type: ignore[union-attr]
        return tensors_in(node.target(*value(node.args), **value(node.kwargs)))[0].dtype  # type: ignore[operator]


def _cast_inputs(node: fx.Node, dtype: torch.dtype) -> None:
    def cast(given: fx.Node) -> fx.Node:
        fake = value(given)
        if not isinstance(fake, torch.Tensor) or not fake.is_floating_point():
            return given
        return emit(node.graph, node, aten.to.dtype, given, dtype)

    with node.graph.inserting_before(node):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), cast)
