"""Capturing a function as the fewest regions that cover its samples and ranges."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from blade_opt.calls import Call, Shapes
from blade_opt.capture.export import CaptureError, Subject, export
from blade_opt.errors import summarize
from blade_opt.ir.host_ops import dim_order
from blade_opt.ir.nodes import placeholders, value
from blade_opt.ir.region import Region
from blade_opt.ir.sizes import hull, sizes_of
from blade_opt.passes.equivalence import generalizes
from blade_opt.passes.explicit_casts import make_casts_explicit
from blade_opt.passes.fold_constants import fold_constants
from blade_opt.passes.functionalize import UnsupportedWriteError, functionalize
from blade_opt.passes.simplify import simplify
from blade_opt.passes.suppression import merge_filters_into_nms
from blade_opt.pipeline.bounds import check_and_bound
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.running import Runner
from blade_opt.shape_infer.observed import Group, Observed
from blade_opt.shape_infer.probing import Place, varying_axes, with_sizes

MAX_REGIONS = 8  # each holds engines, and so a copy of the weights
_MAX_TRACES = 10
_INNER_POINTS = 9


@dataclass
class Captured:
    regions: list[Region]
    partial: bool  # whether they serve only some of the sizes that the function takes in range


def capture(subject: Subject, observed: Observed, runner: Runner, context: Context) -> Captured:
    """Raises CaptureError."""
    if observed.overflowed or len(observed.groups) > MAX_REGIONS:
        raise CaptureError("its calls differ in too many flags, scalars or container sizes")
    context.steps.show(f"Capturing {subject.name}")
    captured = Captured([], partial=False)
    for group in observed.groups.values():
        regions = _cover(subject, group, runner, captured, context)
        for region in regions:
            after = context.passes.follow(context.name("region"), region.graph)
            fold_constants(region.graph, keep=lambda node: context.exclusion(node) is not None)
            after("fold_constants", region.graph)
            check_and_bound(region, group, subject.module.forward, runner, context)
        captured.regions += regions
    return captured


def _cover(
    subject: Subject, group: Group, runner: Runner, captured: Captured, context: Context
) -> list[Region]:
    whole = hull([corner for extent in group.ranges for corner in (extent.min, extent.max)])
    axes = varying_axes(whole)
    dynamic = {place for axis in axes for place in axis}
    regions: list[Region] = []
    traces = 0

    def is_covered(shapes: Shapes) -> bool:
        return any(region.admits(shapes) for region in regions)

    def may_trace() -> bool:
        """Even when time is out, one graph is needed to report what stays in Torch."""
        return traces < _MAX_TRACES and (not regions or context.seconds_left > 0)

    def add(call: Call, shapes: Shapes) -> bool:
        """False if the module refuses these shapes, which no sample had."""
        try:
            region = _trace(subject, call, shapes, dynamic, runner, context)
        except CaptureError:
            if shapes == call.shapes:
                raise
            return False
        captured.partial |= _fixes_a_size(region, group, shapes)
        twin = next((each for each in regions if _same_program(each, region)), None)
        if twin is not None:
            twin.guards += region.guards
        else:
            regions.append(region)
            # Resized data may be invalid, so it is only run at sizes that the user vouches for.
            region.samples = [call.resized(shapes)] if group.declared else []
        return True

    for call, shapes in _points(group, axes):
        wanted = shapes == call.shapes or not captured.partial
        if wanted and may_trace() and not is_covered(shapes):
            traces += 1
            add(call, shapes)
    inner = list(_inner_points(group))
    gaps = [shapes for shapes in inner if not is_covered(shapes)]
    if not captured.partial and 2 * len(gaps) > len(inner) and context.seconds_left > 0:
        captured.partial = add(group.examples[0].call, gaps[0])
    return _with_samples(regions, group)[: MAX_REGIONS - len(captured.regions)]


def _inner_points(group: Group) -> Iterator[Shapes]:
    """Shapes spread over the ranges, to tell whether guards admit more than the samples."""
    draw = random.Random(0).randint
    for extent in group.ranges * _INNER_POINTS:
        sizes = {}
        for axis in varying_axes(extent):
            low, high = (corner[axis[0][0]][axis[0][1]] for corner in (extent.min, extent.max))
            sizes.update(dict.fromkeys(axis, draw(min(max(2, low), high), high)))
        yield with_sizes(extent.min, sizes)


def _points(group: Group, axes: list[list[Place]]) -> Iterator[tuple[Call, Shapes]]:
    """Shapes to trace at, each with a real call. The most general come first."""
    places = [place for axis in axes for place in axis]

    def small(shapes: Shapes) -> int:
        return sum(shapes[leaf][dim] < 2 for leaf, dim in places)

    calls = sorted((example.call for example in group.examples), key=lambda c: small(c.shapes))
    inside = [call for call in calls if any(extent.holds(call.shapes) for extent in group.ranges)]
    first = (inside or calls)[0]
    if inside and small(first.shapes):
        top = next(extent.max for extent in group.ranges if extent.holds(first.shapes))
        raised = {(i, d): min(2, top[i][d]) for i, d in places if first.shapes[i][d] < 2}
        yield first, with_sizes(first.shapes, raised)
    yield from ((call, call.shapes) for call in inside)
    for extent in group.ranges:
        general = {(i, d): min(max(2, extent.min[i][d]), extent.max[i][d]) for i, d in places}
        yield from ((first, shapes) for shapes in (*extent.opt, extent.max))
        yield first, with_sizes(extent.min, general)
        reach_one = [axis for axis in axes if extent.min[axis[0][0]][axis[0][1]] < 2]
        for count in (1, 2):
            for chosen in combinations(reach_one[:3], count):
                yield first, with_sizes(extent.max, {p: 1 for axis in chosen for p in axis})


def _with_samples(regions: list[Region], group: Group) -> list[Region]:
    """Gives each region the real calls that it admits. One with no data cannot be checked."""
    real: dict[Region, list[Call]] = {}
    for call in (example.call for example in group.examples):
        owner = next((region for region in regions if region.admits(call.shapes)), None)
        if owner is not None and any(extent.holds(call.shapes) for extent in group.ranges):
            real.setdefault(owner, []).append(call)
    for region in regions:
        region.samples = real.get(region, region.samples)
    return [region for region in regions if region.samples]


def _trace(
    subject: Subject,
    call: Call,
    shapes: Shapes,
    dynamic: set[Place],
    runner: Runner,
    context: Context,
) -> Region:
    call = call if shapes == call.shapes else call.resized(shapes)
    traced = export(subject, call, dynamic, runner.state.written)
    after = context.passes.follow(context.name("trace"))
    after("export", traced.graph)
    if traced.uses_autocast:
        make_casts_explicit(traced.graph)
        after("make_casts_explicit", traced.graph)
    try:
        functional = functionalize(traced.graph)
    except UnsupportedWriteError as error:
        raise CaptureError(str(error)) from error
    except RuntimeError as error:  # an op that it had to repeat has no fake implementation
        raise CaptureError(summarize(error)) from error
    after("functionalize", functional.graph)
    simplify(functional.graph)
    after("simplify", functional.graph)
    merge_filters_into_nms(functional.graph)
    after("merge_filters_into_nms", functional.graph)
    fakes = value(placeholders(functional.graph))
    layouts = [None if leaf is None else dim_order(f) for leaf, f in zip(call.kind.leaves, fakes)]
    return Region(
        functional.graph,
        call.kind,
        traced.output,
        [traced.guard],
        traced.env,
        functional.writes,
        layouts if functional.layout_bound or functional.writes or traced.reads_strides else None,
    )


def _same_program(general: Region, special: Region) -> bool:
    alike = (general.output, general.writes) == (special.output, special.writes)
    same_layouts = (general.layouts is None) == (special.layouts is None)
    return alike and same_layouts and generalizes(general.graph, special.graph)


def _fixes_a_size(region: Region, group: Group, shapes: Shapes) -> bool:
    """Whether the code needed, as a plain number, a size that should vary."""
    return any(
        size.is_Integer
        and shapes[leaf][dim] > 1
        and max(2, each.min[leaf][dim]) < each.max[leaf][dim]
        for leaf, node in enumerate(placeholders(region.graph))
        for dim, size in enumerate(sizes_of(value(node)))
        for each in group.ranges
    )
