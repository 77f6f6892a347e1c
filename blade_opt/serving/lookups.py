"""Which inputs index an embedding table. On a GPU, a bad index would fail every later call too."""

import operator
from typing import Any

from torch import fx

from blade_opt.ir.nodes import aten, packet, placeholders
from blade_opt.runtime.dispatch import Variant
from blade_opt.saving.fallback import torch_graphs

_KEEP_ALL = (aten.view, aten.reshape, aten.flatten, aten.unsqueeze, aten.squeeze, aten.contiguous)


def table_sizes(variant: Variant) -> dict[int, int]:
    """By leaf, the fewest rows of the tables that it indexes whole."""
    count = len(variant.stretches)
    inputs = placeholders(variant.graph)
    graphs = dict(zip(inputs, torch_graphs(variant)))
    found = {leaf: _sizes(node, graphs) for leaf, node in enumerate(inputs[count:])}
    return {leaf: min(sizes) for leaf, sizes in found.items() if sizes}


def _sizes(node: fx.Node, graphs: dict[fx.Node, fx.Graph]) -> list[int]:
    sizes = []
    for user in node.users:
        first: Any = user.args[0]
        if packet(user) is aten.embedding and first is not node and "tensor" in first.meta:
            sizes.append(len(first.meta["tensor"]))
        elif user.target is operator.call:
            inner = placeholders(graphs[first])[user.args.index(node) - 1]
            sizes += _sizes(inner, graphs)
        elif packet(user) in _KEEP_ALL and first is node:
            sizes += _sizes(user, graphs)
    return sizes
