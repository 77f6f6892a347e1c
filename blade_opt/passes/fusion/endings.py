"""Fuses into a product or norm what follows it: a residual sum, an activation, a cast to FP8."""

import operator
from typing import Any

from torch import fx

from blade_opt.ir.nodes import arguments, emit, families, replace
from blade_opt.kernels.convolutions import conv
from blade_opt.kernels.normalization import add_norm
from blade_opt.kernels.products import linear, quantize
from blade_opt.passes.fusion.matching import (
    absorb,
    activation_of,
    calls_of,
    is_call,
    only_user,
    plain_sum,
    stands_for,
)

_REARRANGING = families("flatten reshape transpose permute squeeze unsqueeze")


def hoist_activations(graph: fx.Graph) -> None:
    """Above the views of a product's result, as where an image becomes a sequence."""
    for node in calls_of(graph, conv, linear):
        last: Any = node
        while is_call(only_user(last), *_REARRANGING):
            last = only_user(last)
        ending: Any = only_user(last)
        if last is not node and activation_of(ending):
            view: Any = only_user(node)
            with graph.inserting_before(view):
                early = emit(graph, ending, ending.target, node, *ending.args[1:], **ending.kwargs)
            view.replace_input_with(node, stands_for(early, ending))
            replace(ending, last)


def fuse_endings(graph: fx.Graph) -> None:
    for node in calls_of(graph, conv, linear):
        chain, given = [node], arguments(node)
        if given["activation"]:
            continue
        terms = plain_sum(only_user(node))
        if terms and terms[0] is not terms[1]:
            given["residual"] = terms[terms[0] is node]
            chain.append(only_user(node))  # type: ignore[arg-type]
        if activation := activation_of(only_user(chain[-1])):
            given["activation"] = activation
            chain.append(only_user(chain[-1]))  # type: ignore[arg-type]
        if len(chain) > 1:
            with graph.inserting_before(chain[-1]):
                absorb(emit(graph, node, node.target, *given.values()), *chain)  # type: ignore[arg-type]
            for replaced in reversed(chain[:-1]):
                graph.erase_node(replaced)


def fuse_quantization(graph: fx.Graph) -> None:
    for node in calls_of(graph, quantize):
        source: Any = node.args[0]
        scale = node.args[1]
        if is_call(source, linear) and only_user(source) and len(source.args[-1]) == 1:
            with graph.inserting_before(node):
                factors = [*source.args[-1], scale]
                fused = emit(graph, source, linear, *source.args[:-1], factors)
            fused.meta.update({key: source.meta[key] for key in ("op", "ops")})
            replace(node, fused)
        elif source.target is operator.getitem and source.args[1] == 0:
            norm = source.args[0]
            if is_call(norm, add_norm) and not norm.args[-1]:
                norm.update_arg(len(norm.args) - 1, scale)
                norm.meta["val"] = [*norm.meta["val"], node.meta["val"]]
                with graph.inserting_before(node):
                    narrow = emit(graph, node, operator.getitem, norm, len(norm.meta["val"]) - 1)
                replace(node, narrow)
