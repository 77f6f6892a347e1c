"""One node as a small graph of simpler ops, which takes the node's inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from blade_opt.errors import summarize
from blade_opt.ir.nodes import arguments, op_name, tensors_in, value
from blade_opt.passes.functionalize import functionalize
from blade_opt.passes.simplify import simplify


class ExpansionError(Exception):
    """The rewrite or decomposition could not be traced for these arguments."""


def decompose(node: fx.Node) -> fx.Graph | None:
    """By Torch's own definition of the op, if it has one."""
    op = node.target
    if not isinstance(op, OpOverload):
        return None
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    function = op.decompose if composite else decomposition_table.get(op)
    if function is None:
        return None
    return _trace(node, (node.args, node.kwargs), lambda given: function(*given[0], **given[1]))


def expand(node: fx.Node, rewrite: Callable[..., Any]) -> fx.Graph | None:
    """By `rewrite(op, arguments by name)`, unless that returns NotImplemented."""
    given = arguments(node)
    # Before dispatch, so that ops such as `max_pool2d` stay whole.
    return _trace(node, given, lambda named: rewrite(node.target, dict(named)), pre_dispatch=True)


def _trace(
    node: fx.Node, template: Any, function: Callable[[Any], Any], pre_dispatch: bool = False
) -> fx.Graph | None:
    sources, declined = node.all_input_nodes, []

    def run(*inputs: Any) -> list[Any]:
        made = function(map_arg(template, dict(zip(sources, inputs)).__getitem__))
        if made is NotImplemented:
            declined.append(True)
        return [] if declined else tree_leaves(made)

    try:
        with detect_fake_mode(tensors_in(value([node, *sources]))), enable_python_dispatcher():  # type: ignore[union-attr]
            fakes = value(sources)
            dense = [f.new_empty(f.shape) if isinstance(f, torch.Tensor) else f for f in fakes]
            traced = make_fx(run, pre_dispatch=pre_dispatch)(*dense)
        for each in traced.graph.find_nodes(op="get_attr"):
            each.meta.update(tensor=getattr(traced, each.target), owned=False)
        parts = functionalize(traced.graph).graph
    except Exception as error:  # Torch's decompositions raise all sorts for cases they lack
        raise ExpansionError(f"{op_name(node)} did not decompose: {summarize(error)}") from error
    simplify(parts)
    return None if declined else parts
