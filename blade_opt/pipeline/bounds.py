"""Running a region on its samples: to check the capture, and to bound every size in it."""

import warnings
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from blade_opt.calls import Call, Shapes, shapes_of, volume
from blade_opt.capture.export import CaptureError
from blade_opt.compare import compare
from blade_opt.errors import summarize
from blade_opt.ir.nodes import placeholders, value
from blade_opt.ir.program import call_target, interpret
from blade_opt.ir.region import Region
from blade_opt.ir.sizes import Binding, Bounds, Range, bind, hull, sizes_of
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.running import Runner
from blade_opt.shape_infer.observed import Group
from blade_opt.shape_infer.probing import HEADROOM
from blade_opt.structure import unflatten

_MAX_NUDGE = 64


def check_and_bound(
    region: Region, group: Group, function: Callable[..., Any], runner: Runner, context: Context
) -> None:
    """Raises CaptureError if the graph, run in Torch, does not do what `function` does."""
    tolerance = context.tolerance(region.graph)
    data_sizes: list[Binding] = []
    for call in region.samples:
        for node in region.graph.find_nodes(op="get_attr"):
            if node.meta.get("state"):
                runner.state.before_write(node.meta["tensor"])
        data_sizes.append({})
        try:
            expected = runner.outcome(call, function)
            actual = _outcome(region, call.copy(), runner, data_sizes[-1])
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise CaptureError(f"its graph raises {summarize(error)}") from error
        if problem := compare(actual, expected, tolerance).problem:
            raise CaptureError(f"its graph does not do what it does: {problem}")
    extents = filter(None, (_admitted_part(region, extent) for extent in group.ranges))
    region.bounds = [_bounds(region, extent, data_sizes) for extent in extents]


def _outcome(region: Region, call: Call, runner: Runner, data_sizes: Binding) -> dict[str, Any]:
    on_gpu = runner.device is not None and runner.device.type == "cuda"

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        result = (_noting_syncs if on_gpu else call_target)(node, args, kwargs)
        for fake, real in zip(tree_leaves(value(node)), tree_leaves(result)):
            if isinstance(real, torch.Tensor) and real.device != getattr(fake, "device", None):
                node.meta["syncs"] = True  # traced wrongly, so it cannot be part of a CUDA graph
            if isinstance(fake, torch.Tensor | torch.SymInt) and free_unbacked_symbols(fake):
                data_sizes.update(bind([fake], shapes_of([real])))
        return result

    with runner.state.preserved(runner.device):
        leaves = interpret(region.graph, call.leaves, step)
        return runner.effects(unflatten(region.output, iter(leaves)), call.named())


class _Warning(torch.autograd.Function):
    """Calls a function such that Torch's C++ warnings reach Python, which `torch.ops` does not."""

    @staticmethod
    def forward(context: Any, function: Callable[[], None]) -> None:
        function()


def _noting_syncs(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Marks an op that waits for the GPU, since a CUDA graph must be cut there."""
    mode, results = torch.cuda.get_sync_debug_mode(), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # "error" would raise in other threads too
        try:
            _Warning.apply(lambda: results.append(call_target(node, args, kwargs)))
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        node.meta["syncs"] = True
    return results[0]


def _admitted_part(region: Region, extent: Range) -> Range | None:
    """The part of a range that the region's guards admit, with corners that they admit too."""
    sampled = [call.shapes for call in region.samples if extent.holds(call.shapes)]
    hot = [shapes for shapes in extent.opt if region.admits(shapes)]
    corners = [_nudged(region, extent, extent.min, +1), _nudged(region, extent, extent.max, -1)]
    points = [*sampled, *hot, *filter(None, corners)]
    return hull(points, hot or points[:1]) if points else None


def _nudged(region: Region, extent: Range, corner: Shapes, direction: int) -> Shapes | None:
    """The corner, or the nearest point inside it that passes guards such as divisibility."""
    fakes = value(placeholders(region.graph))

    def limited(size: sympy.Expr, wanted: int, low: int, high: int) -> int:
        if region.env is None or low == high:
            return int(size) if size.is_Integer else wanted
        allowed = region.env.bound_sympy(size)
        lowest = 1 if allowed.lower == 2 and not size.is_Integer else allowed.lower
        return int(min(max(wanted, lowest, low), allowed.upper, high))

    def moved(by: int, batch_too: bool) -> Shapes:
        return tuple(
            tuple(
                limited(size, wanted + by * (dim > 0 or batch_too), low, high)
                for dim, (size, wanted, low, high) in enumerate(zip(sizes_of(fake), *shapes))
            )
            for fake, *shapes in zip(fakes, corner, extent.min, extent.max)
        )

    points = (moved(direction * by, batch) for batch in (False, True) for by in range(_MAX_NUDGE))
    return next((point for point in points if extent.holds(point) and region.admits(point)), None)


def _bounds(region: Region, extent: Range, data_sizes: list[Binding]) -> Bounds:
    fakes = value(placeholders(region.graph))
    low, high = bind(fakes, extent.min), bind(fakes, extent.max)
    sampled = [call.shapes for call in region.samples]
    growth = max(1, volume(extent.max) / max(1, *map(volume, sampled)))
    typical = {}
    for symbol in data_sizes[0]:
        assert region.env is not None
        seen = [sizes[symbol] for sizes in data_sizes]
        allowed = region.env.var_to_range[symbol]
        most = int(min(int(HEADROOM * growth * max(*seen, 1)), allowed.upper))
        # Calls with nothing in a tensor run in Torch, so engines start at 1.
        low[symbol], high[symbol] = int(max(1, allowed.lower)), max(1, most)
        typical[symbol] = max(low[symbol], max(seen, key=seen.count))
    return Bounds(low, high, tuple({**bind(fakes, shapes), **typical} for shapes in extent.opt))
