"""Makes one op of a detector's filters, its NMS, and the cut to the best few boxes.

Each filter would make the host wait for a count. As masks over all the rows they need none.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from blade_opt.ir.nodes import arguments, aten, emit, families, packet, remove_dead, value
from blade_opt.kernels.detection import batched_nms, best_boxes

# These cannot fail on a row that a filter would have dropped.
_ELEMENTWISE = families(
    "add sub mul neg abs ge gt le lt eq ne __and__ __or__ bitwise_and bitwise_or bitwise_not "
    "logical_and logical_or logical_not"
)


def merge_filters_into_nms(graph: fx.Graph) -> None:
    for nms in graph.find_nodes(op="call_function", target=batched_nms):
        if cut := _only_cut(nms):
            nms.target, nms.args = best_boxes, (*nms.args, None, arguments(cut)["end"])
            nms.meta["op"] = "blade_opt::batched_nms"
            while _take_in_a_filter(nms, cut):
                remove_dead(graph)


def _sizes(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is aten.sym_size.int]


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is not aten.sym_size.int]


def _only_cut(nms: fx.Node) -> fx.Node | None:
    """The slice of the first results, if nothing depends on those after them."""
    cut, *others = _readers(nms) or [nms]
    if others or cut.target is not aten.slice.Tensor:
        return None
    _, _, start, limit, step = arguments(cut).values()
    if start not in (0, None) or step != 1 or not isinstance(limit, int) or limit < 1:
        return None

    def holds_after_the_cut(use: fx.Node) -> bool:
        if use.target is torch.sym_min:
            return limit in use.args
        lower = use.args[use.target is operator.ge]
        return use.target in (operator.ge, operator.le) and lower in (0, *_sizes(cut))

    uses = (use for size in _sizes(nms) for use in size.users)
    return cut if all(len(use.args) == 2 and holds_after_the_cut(use) for use in uses) else None


def _filtered_by(node: Any) -> fx.Node | None:
    """For `rows[chosen]`, the chosen."""
    picks = packet(node) is aten.index and len(node.args[1]) == 1
    return node.args[1][0] if picks else None


def _mask_of(chosen: Any) -> fx.Node | None:
    if chosen.target is operator.getitem and chosen.args[0].target is aten.where.default:
        chosen = chosen.args[0].args[0]
    return chosen if value(chosen).dtype == torch.bool and value(chosen).dim() == 1 else None


def _take_in_a_filter(nms: fx.Node, cut: fx.Node) -> bool:
    """If the last filter is on all that NMS reads and picks from, moves it into the mask."""
    given: Any = nms.args
    readers, chosen = _readers(cut), _filtered_by(given[0])
    mask = chosen and _mask_of(chosen)
    if not chosen or not mask or any(_filtered_by(reader) is not cut for reader in readers):
        return False
    filtered: list[Any] = [*given[:3], *(reader.args[0] for reader in readers)]
    if not all(_filtered_by(each) is chosen and _is_as_long(each, mask) for each in filtered):
        return False
    if given[4] is not None:
        if not _is_row_by_row(given[4], chosen, mask):
            return False
        with nms.graph.inserting_before(nms):
            mask = emit(nms.graph, mask, aten.logical_and.default, mask, _unfiltered(given[4]))
    nms.args = (*(each.args[0] for each in given[:3]), given[3], mask, given[5])
    for reader, source in zip(readers, filtered[3:]):
        reader.update_arg(0, source.args[0])
    for counted in dict.fromkeys([chosen, *filtered]):
        _drop_plain_assertions(counted, value(mask).shape[0])
    return True


def _is_as_long(filtered: Any, mask: fx.Node) -> bool:
    return statically_known_true(value(filtered.args[0]).shape[0] == value(mask).shape[0])


def _is_row_by_row(node: Any, chosen: fx.Node, mask: fx.Node) -> bool:
    """Whether each row of the result comes from the same row of filtered tensors alone."""
    if _filtered_by(node) is chosen:
        return _is_as_long(node, mask)
    inputs = node.all_input_nodes
    if not inputs or not all(isinstance(value(each), torch.Tensor) for each in inputs):
        return False
    if node.target is aten.select.int:
        by_row = node.args[1] % value(inputs[0]).dim() != 0
    else:
        same_rank = all(value(each).dim() == value(node).dim() for each in inputs)
        by_row = packet(node) in _ELEMENTWISE and same_rank
    return by_row and all(_is_row_by_row(each, chosen, mask) for each in inputs)


def _unfiltered(node: Any) -> fx.Node:
    if _filtered_by(node):
        return node.args[0]
    args, kwargs = map_arg((node.args, node.kwargs), _unfiltered)
    return emit(node.graph, node, node.target, *args, **kwargs)


def _drop_plain_assertions(counted: fx.Node, rows: Any) -> None:
    """Those that hold of any filter's count. Others stand for a branch, and keep the filter."""
    for size in _sizes(counted):
        for test in list(size.users):
            bound = test.args[-1]
            at_least_none = test.target is operator.ge and bound == 0
            at_most_all = test.target is operator.le and isinstance(bound, int)
            if at_least_none or (at_most_all and statically_known_true(rows <= bound)):
                for assertion in [
                    user for user in test.users if packet(user) is aten._assert_scalar
                ]:
                    size.graph.erase_node(assertion)
