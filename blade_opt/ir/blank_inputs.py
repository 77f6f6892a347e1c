"""Whether a graph can be run on zeros. On a GPU, a value that an op rejects ends the process."""

import operator

from torch import fx

from blade_opt.ir.nodes import aten, calls_in, families, may_alias, packet

_TAKE_INDICES = families(
    "embedding embedding_bag gather index index_select index_put index_add index_copy index_fill "
    "scatter scatter_add scatter_reduce take take_along_dim one_hot nll_loss nll_loss_nd "
    "cross_entropy_loss max_unpool2d"
)
_CHECK_VALUES = families(
    "repeat_interleave multinomial bernoulli binary_cross_entropy masked_scatter"
)


def runs_on_zeros(graph: fx.Graph) -> bool:
    """Zero is a valid index, but one computed from zeros, such as `mask.sum() - 1`, may not be."""
    zeros: set[fx.Node] = set(graph.find_nodes(op="placeholder"))
    computed: set[fx.Node] = set()
    for node in calls_in(graph):
        given = node.all_input_nodes
        if packet(node) is aten.sym_size or not any(n in zeros or n in computed for n in given):
            continue
        if packet(node) in _CHECK_VALUES:
            return False
        if packet(node) in _TAKE_INDICES:
            indices = [n for n in given if n is not node.args[0] or packet(node) is aten.one_hot]
            if computed.intersection(indices):
                return False
        keeps_zeros = may_alias(node) or node.target is operator.getitem
        (zeros if keeps_zeros and not computed.intersection(given) else computed).add(node)
    return True
