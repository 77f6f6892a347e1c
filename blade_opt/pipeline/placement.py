"""Choosing, by measurement, how each stretch runs at each of its shapes."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from blade_opt.backends.base import Backend
from blade_opt.calls import Shapes, shapes_of, volume
from blade_opt.errors import summarize
from blade_opt.ir.nodes import placeholders, value
from blade_opt.ir.sizes import ranges_of
from blade_opt.pipeline.building import Inputs, Part
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.forms import Forms
from blade_opt.pipeline.layouts import Draft, torch_layout
from blade_opt.pipeline.racing import settle, typical_milliseconds
from blade_opt.plan import Placement, Reason
from blade_opt.runtime.cuda_graphs import GraphStore
from blade_opt.runtime.session import Miss
from blade_opt.runtime.stretch import Layout, Stretch

_MARGIN = 1.01  # a later candidate must win by this much, so noise does not pick among equals
_MAX_TIMED_SHAPES = 6
_FAILURES = (Reason.BUILD_FAILED, Reason.DISAGREES)
# A second backend is tried only where a stretch takes this long, and this share of the module.
_WORTH_COMPILING_MILLISECONDS = {"cpu": 2.0, "cuda": 0.5}
_WORTH_COMPILING_SHARE = 0.05
_CLEAR_GAIN = 1.3  # over Torch; a C++ compilation takes a minute, and seldom beats that


def place(part: Part, context: Context) -> Stretch:
    name = context.name("stretch")
    ranges = ranges_of(placeholders(part.graph), part.bounds)
    hot = list(dict.fromkeys(shapes for extent in ranges for shapes in extent.opt))
    timed, replays = _timed_inputs(part, hot), _shapes_repeat(part)
    forms = Forms(part, context)
    plain = torch_layout(part, context, Reason.NO_BACKEND if part.samples else Reason.NO_SAMPLE)
    candidates = _candidates(part, timed, plain, forms, context) if part.samples else []
    if not context.measures or not any(layout.engines for layout in candidates):
        choices = {hot[0]: (candidates or [plain])[0]}
    else:
        context.steps.show(f"Timing {name}")
        rivals = [torch_layout(part, context, Reason.SLOWER), *(c for c in candidates if c.engines)]
        varies = any(extent.min != extent.max for extent in ranges)
        steady = [layout for layout in rivals if not (varies and layout.stalls_on_new_shapes)]
        choices = {
            at: _fastest(name, rivals if at in hot else steady, inputs, replays, context)
            for at, inputs in timed.items()
        }
        if not any(layout in steady for layout in choices.values()):  # for every other shape
            choices[()] = _fastest(name, steady, next(iter(timed.values())), replays, context)
    dtypes = [fake.dtype for fake in value(placeholders(part.graph))]
    return Stretch(name, context.session, plain, choices, dtypes, hot if replays else [])


def _shapes_repeat(part: Part) -> bool:
    """Sizes that depend on data seldom come twice, unless they are capped, as by a top-k."""
    fakes = value(placeholders(part.graph))
    counted = [index for index, fake in enumerate(fakes) if free_unbacked_symbols(fake.shape)]
    return len({shapes_of([sample[i] for i in counted]) for sample in part.samples}) == 1


def _timed_inputs(part: Part, hot: list[Shapes]) -> dict[Shapes, Inputs]:
    """Real inputs at the hot shapes, then at the smallest and largest."""
    by_shapes = {shapes_of(sample): sample for sample in part.samples}
    ordered = sorted(by_shapes, key=volume)
    wanted = [shapes for shapes in (*hot, *ordered[:1], *ordered[-1:]) if shapes in by_shapes]
    return {shapes: by_shapes[shapes] for shapes in wanted[:_MAX_TIMED_SHAPES]}


def _candidates(
    part: Part, timed: dict[Shapes, Inputs], plain: Layout, forms: Forms, context: Context
) -> list[Layout]:
    """The first backend shows whether others are worth it, unless one could build beside it."""
    if not context.backends:
        return []
    first, *later = context.backends
    wanted = [(form, first, label) for label, form in forms.for_backend(first).items()]
    layouts = []
    has_budget = context.config.time_budget is not None  # which the first should have to itself
    if has_budget or not any(backend.builds_in_background for backend in later):
        layouts, wanted = _side_by_side(wanted, part, forms, context), []
    for backend in later:
        if _is_worth_trying(backend, part, timed, [plain, *layouts], context):
            for label, form in forms.for_backend(backend).items():
                if any(backend.could_gain(form.graph, at) for at in timed.values()):
                    wanted.append((form, backend, label))
                else:
                    context.session.plan.note(f"{label} was not tried where it has little to fuse.")
    return layouts + _side_by_side(wanted, part, forms, context)


def _side_by_side(
    wanted: list[tuple[Part, Backend, str]], part: Part, forms: Forms, context: Context
) -> list[Layout]:
    """Builds in the background start first and finish last."""
    in_turn = sorted(wanted, key=lambda each: not each[1].builds_in_background)
    with ExitStack() as started:
        drafts = []
        for form, backend, label in in_turn:
            started.callback(backend.stop)
            # A search can take minutes, and what it saves must still beat the first backend.
            search = backend is context.backends[0]
            drafts.append(Draft(form, backend, label, context, search))
        drafts.sort(key=lambda draft: draft.backend.builds_in_background)
        layouts = {draft.label: _finished(draft, part, forms, context) for draft in drafts}
    return [layouts[label] for *_, label in wanted]


def _finished(draft: Draft, part: Part, forms: Forms, context: Context) -> Layout:
    layout = draft.finish()
    failed = [each for each in layout.fallbacks if each.reason in _FAILURES]
    if failed and context.measures:  # if it loses, the report will not list its ops
        context.session.plan.note(f"{draft.label} failed on a stretch: {failed[0].detail}")
    layout = _checked(layout, draft.stretch, part, context)
    if _disagrees(layout) and (other := forms.more_exact(draft.backend, draft.stretch)):
        again = Draft(other, draft.backend, draft.label, context, draft.search)
        return _finished(again, part, forms, context)
    return layout


def _disagrees(layout: Layout) -> bool:
    return not layout.engines and any(each.reason is Reason.DISAGREES for each in layout.fallbacks)


def _is_worth_trying(
    backend: Backend, part: Part, timed: dict[Shapes, Inputs], known: list[Layout], context: Context
) -> bool:
    """For a backend after the first. `known` starts with the stretch in Torch."""
    if context.seconds_left <= backend.least_seconds:
        return False
    ranges = ranges_of(placeholders(part.graph), part.bounds)
    if backend.stalls_on_new_shapes and not any(at in each.opt for each in ranges for at in timed):
        return False  # it could serve hot shapes only

    def milliseconds(layout: Layout, pick: Callable[..., Shapes]) -> float:
        run = partial(layout, *timed[pick(timed, key=volume)])
        return typical_milliseconds(layout.backend, run, context)

    least = _WORTH_COMPILING_MILLISECONDS[context.device.type]
    if milliseconds(known[0], max) < max(
        least, _WORTH_COMPILING_SHARE * context.module_milliseconds
    ):
        return False
    if context.device.type == "cpu" and not known[-1].fallbacks:
        with suppress(Miss):
            return milliseconds(known[0], min) < _CLEAR_GAIN * milliseconds(known[-1], min)
    return True


def _checked(layout: Layout, form: Part, part: Part, context: Context) -> Layout:
    """Each engine agrees with its own graph. Rewrites and several engines can add up to more."""
    if form is part and len(layout.engines) < 2:
        return layout
    found = part.check(layout, part.run_on_samples(), context.tolerance(form.graph))
    if found.problem:
        context.session.plan.note(f"{layout.backend} was dropped for a stretch: {found.problem}")
        return torch_layout(part, context, Reason.DISAGREES, found.problem)
    if form is not part:
        for cluster in layout.clusters:
            cluster.error = max(cluster.error, found.error)
    return layout


def _fastest(
    name: str, rivals: list[Layout], inputs: Inputs, replays: bool, context: Context
) -> Layout:
    runs = {}
    for layout in rivals:
        try:
            runs[layout.backend] = _as_served(
                layout, inputs, context.session.graphs if replays else None
            )
        except Miss as miss:
            context.session.plan.note(f"{name}: {layout.backend} was not timed: {summarize(miss)}")
    times, in_doubt = settle(runs, context)
    chosen = next(key for key, time in times.items() if time <= min(times.values()) * _MARGIN)
    shapes = [list(shape) for shape in shapes_of(inputs)]
    context.session.plan.placements.append(Placement(name, shapes, times, chosen, in_doubt))
    return next(layout for layout in rivals if layout.backend == chosen)


def _as_served(layout: Layout, inputs: Inputs, graphs: GraphStore | None) -> Callable[[], object]:
    """The layout as calls will meet it, with its copies and its crossings to Torch."""
    layout(*inputs)
    if graphs is not None:
        try:
            return partial(graphs.replay, graphs.capture(layout.for_capture(), inputs), inputs)
        except RuntimeError:  # serving will find the same, and say so
            torch.cuda.synchronize(graphs.device)
    return partial(layout, *inputs)
