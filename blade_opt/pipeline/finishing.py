"""The last checks, on the whole module: Torch's answer, no slower, and fully compiled if asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from blade_opt.calls import Call, autocast_as
from blade_opt.compare import Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.running import Runner
from blade_opt.plan import Fallback, Reason
from blade_opt.runtime.dispatch import Dispatcher, Variant
from blade_opt.runtime.stretch import Layout, Stretch
from blade_opt.shape_infer.observed import Observed
from blade_opt.timing import Schedule, percentile, race

_SCHEDULE = Schedule(iterations=3, warmup=2, duration=0.03)
_SLOWER = 1.03
Function = Callable[..., Any]


def _stretches(dispatchers: list[Dispatcher]) -> list[Stretch]:
    return [s for each in dispatchers for variant in each.variants for s in variant.stretches]


def _layouts(variant: Variant) -> list[Layout]:
    return [layout for stretch in variant.stretches for layout in stretch.layouts]


def _left_in_torch(variant: Variant) -> list[Fallback]:
    left = list(variant.fallbacks)
    for stretch in variant.stretches:  # an op that several layouts leave is listed once
        listed: set[Fallback] = set()
        for layout in stretch.layouts:
            left += [each for each in layout.fallbacks if each not in listed]
            listed.update(layout.fallbacks)
    return left


def give_up(dispatcher: Dispatcher, context: Context, reason: Reason, detail: str = "") -> None:
    """Leaves the dispatcher's function to Torch, and lists its ops."""
    plan = context.session.plan
    for variant in dispatcher.variants:
        plan.fallbacks += variant.fallbacks
        for stretch in variant.stretches:
            own = {(f.op, f.origin): f for layout in stretch.layouts for f in layout.fallbacks}
            plan.fallbacks += [
                own.get((each.op, each.origin), replace(each, reason=reason, detail=detail))
                for each in stretch.torch_layout.fallbacks
            ]
    dispatcher.use([])


def drop_idle(context: Context) -> None:
    """Without an engine or a CUDA graph, a region would only add its guards to Torch's time."""
    for dispatcher in context.dispatchers:
        layouts = [layout for variant in dispatcher.variants for layout in _layouts(variant)]
        if not any(layout.engines or context.session.graphs for layout in layouts):
            give_up(dispatcher, context, Reason.NO_BACKEND)


def verify(fast: Function, observed: Observed, runner: Runner, context: Context) -> None:
    """Gives up regions, the least exact first, until the module agrees on every sample."""
    context.steps.show("Checking the whole module")
    tolerance = Tolerance(context.config.tolerance, context.floor)
    expected = [runner.outcome(example.call) for example in observed.examples]

    def problem(excuse_ties: bool) -> str | None:
        for example, wanted in zip(observed.examples, expected):
            found = _difference(example.call, fast, wanted, runner, tolerance)
            if found and excuse_ties and example.watch and example.watch.ties:
                # Each engine agreed on Torch's inputs, so only the wiring is left to check.
                with _engines_off(context):
                    found = _difference(example.call, fast, wanted, runner, tolerance)
            if found:
                return found
        return None

    def largest_error(dispatcher: Dispatcher) -> float:
        layouts = [layout for variant in dispatcher.variants for layout in _layouts(variant)]
        return max((c.error for layout in layouts for c in layout.clusters), default=0.0)

    for dispatcher in sorted(context.dispatchers, key=largest_error, reverse=True):
        if dispatcher.variants:
            if (found := problem(not callable(tolerance.given))) is None:
                return
            give_up(dispatcher, context, Reason.DISAGREES, f"in the whole module, {found}")


def _difference(
    call: Call, fast: Function, wanted: dict[str, Any], runner: Runner, tolerance: Tolerance
) -> str | None:
    try:
        actual = runner.outcome(call, fast)
    except RuntimeError as error:
        return f"a sample raises {summarize(error)}"
    for part in wanted:  # the user's own function judges results only
        usual = part != "result" and callable(tolerance.given)
        limit = replace(tolerance, given=None) if usual else tolerance
        if found := compare(actual[part], wanted[part], limit).problem:
            return found if part == "result" else f"the {part} after the call: {found}"
    return None


@contextmanager
def _engines_off(context: Context) -> Iterator[None]:
    choices = {stretch: stretch.choices for stretch in _stretches(context.dispatchers)}
    for stretch in choices:
        stretch.choices = dict.fromkeys(stretch.choices, stretch.torch_layout)
    try:
        yield
    finally:
        for stretch, chosen in choices.items():
            stretch.choices = chosen


def milliseconds(
    rivals: dict[str, Function], observed: Observed, runner: Runner, context: Context
) -> dict[str, float]:
    """Each function's time over the most frequent calls."""
    calls = observed.hot_calls
    totals = dict.fromkeys(rivals, 0.0)
    for call in calls:
        with runner.state.preserved(context.device):
            args, kwargs = call.copy().apply(lambda *args, **kwargs: (args, kwargs))
            runs = {name: partial(rival, *args, **kwargs) for name, rival in rivals.items()}
            with autocast_as(call.autocast):
                timings = race(runs, context.device, _SCHEDULE)
        for name in totals:
            totals[name] += percentile(timings[name]) / len(calls)
    return totals


def keep_only_if_faster(
    fast: Function, original: Function, observed: Observed, runner: Runner, context: Context
) -> None:
    if not context.measures or not _stretches(context.dispatchers):
        return
    context.steps.show("Timing the whole module")
    graphs = context.session.graphs
    for _ in range(2):  # a loss must repeat, so that one noisy timing does not discard the work
        with graphs.warming() if graphs else nullcontext():  # a call that repeats would replay
            times = milliseconds({"original": original, "fast": fast}, observed, runner, context)
        if times["fast"] <= times["original"] * _SLOWER:
            return
    detail = f"the whole module took {times['fast']:.3g} ms, against {times['original']:.3g} ms"
    for dispatcher in context.dispatchers:
        give_up(dispatcher, context, Reason.SLOWER, detail)


def prepare_graphs(context: Context) -> None:
    session = context.session
    session.stretches = _stretches(context.dispatchers)
    if session.graphs is not None:
        context.steps.show("Capturing CUDA graphs")
        session.graphs.reset()  # the pool so far also served the candidates that lost
        session.warm_up()
        torch.cuda.empty_cache()  # of the losers, and of the capture stream, which no call uses


def write_plan(context: Context) -> None:
    plan = context.session.plan
    context.session.stretches = _stretches(context.dispatchers)
    for variant in (variant for each in context.dispatchers for variant in each.variants):
        plan.clusters += [cluster for layout in _layouts(variant) for cluster in layout.clusters]
        plan.fallbacks += _left_in_torch(variant)
