"""Rewrites for the backends that run Torch's kernels and ours. ONNX backends do their own."""

from collections.abc import Callable

from torch import fx

from blade_opt.ir.nodes import copy_graph, remove_dead
from blade_opt.passes.fold_constants import fold_constants
from blade_opt.passes.fusion.attention import fuse_attention
from blade_opt.passes.fusion.batch_norm import fold_batch_norms, fuse_batch_norms
from blade_opt.passes.fusion.convolutions import (
    fuse_convolutions,
    fuse_pools,
    fuse_shortcuts,
    respell_as_2d,
)
from blade_opt.passes.fusion.endings import fuse_endings, fuse_quantization, hoist_activations
from blade_opt.passes.fusion.formulas import recognize_gelu, recognize_rms_norms
from blade_opt.passes.fusion.group_norms import fuse_group_norms
from blade_opt.passes.fusion.linears import (
    fold_scales,
    fuse_linears,
    merge_gates,
    merge_linears,
    respell_as_linears,
    unflatten_linears,
)
from blade_opt.passes.fusion.norms import fuse_linears_into_norms, fuse_norms
from blade_opt.passes.fusion.resizing import fuse_resizing
from blade_opt.passes.fusion.written_attention import fuse_written_attention


def fold_biases(graph: fx.Graph) -> None:
    """Attention pads its bias, which may be fixed."""
    fold_constants(graph, keep=lambda node: bool(node.meta.get("kept")))


PASSES = (
    *(respell_as_2d, fold_batch_norms, fuse_convolutions, fuse_batch_norms),
    *(respell_as_linears, unflatten_linears),
    *(recognize_gelu, recognize_rms_norms, fold_scales, merge_gates, merge_linears, fuse_linears),
    *(fuse_attention, fuse_written_attention, fuse_norms),
    *(hoist_activations, fuse_endings, fuse_quantization),
    *(fuse_group_norms, fuse_resizing, fuse_pools),
    *(fuse_shortcuts, fuse_linears_into_norms, fold_biases),
)


def fuse(
    graph: fx.Graph, after: Callable[[str, fx.Graph], None] = lambda *_: None, folds: bool = True
) -> fx.Graph:
    """A new graph. Nodes marked `meta["kept"]` are left as they are."""
    graph = copy_graph(graph)
    for rewrite in (each for each in PASSES if folds or each is not fold_batch_norms):
        rewrite(graph)
        remove_dead(graph)
        after(rewrite.__name__, graph)
    return graph
