"""Telling a cache that is filled once from state that moves, which must stay in Python."""

from collections.abc import Callable

from torch._subclasses import FakeTensor

from blade_opt.capture.state import PythonState
from blade_opt.compare import compare
from blade_opt.errors import summarize
from blade_opt.pipeline.running import Runner
from blade_opt.runtime.lazy_state import UNSET, LazyState, same_value
from blade_opt.shape_infer.observed import Observed
from blade_opt.shape_infer.probing import Replay, fake_call
from blade_opt.structure import opaque_type, split


def settle_lazy_state(observed: Observed, runner: Runner, note: Callable[[str], None]) -> LazyState:
    """Fills the caches in the snapshot, if that is all that the samples changed.

    They must come out alike for every sample and at both ends of the range without a look at any
    value, stay as they are on the next call, and leave that call's result as it would have been.
    """
    state, lazy = runner.state, LazyState()
    if not state.stateful:
        return lazy
    try:
        if _learn(lazy, observed, runner) and _is_stable(lazy, observed, runner):
            state.stateful.clear()
            state.caches.update(lazy.settled)
            return lazy
    except Exception as error:  # the user's code read a value of a fake tensor, and may store it
        note(f"The module's state could not be shown to be a cache: {summarize(error)}")
    lazy.unsettle()
    return LazyState()


def _learn(lazy: LazyState, observed: Observed, runner: Runner) -> bool:
    for group in observed.groups.values():
        for example in group.branches:
            assert example.watch is not None
            for extent in group.ranges:
                for corner, scale in ((extent.min, 1.0), (extent.max, 2.0)):
                    replay = Replay(example.watch, scale, reads_values=False)
                    with runner.state.preserved(runner.device):
                        runner.silence_hooks()
                        before = PythonState(runner.module.modules())
                        with replay:
                            fake_call(example.call, corner, replay).apply(runner.function)
                        if (assigned := before.assignments()) is None:
                            return False
                    structure, leaves = split(list(assigned.values()))
                    if opaque_type(structure) or any(isinstance(t, FakeTensor) for t in leaves):
                        return False
                    if lazy.settled and not _same(assigned, lazy.settled):
                        return False
                    lazy.settled = assigned
    lazy.initial = {(module, name): vars(module).get(name, UNSET) for module, name in lazy.settled}
    return bool(lazy.settled)


def _same(one: dict, other: dict) -> bool:
    return one.keys() == other.keys() and all(same_value(one[key], other[key]) for key in one)


def _is_stable(lazy: LazyState, observed: Observed, runner: Runner) -> bool:
    for example in observed.examples:
        lazy.unsettle()
        first = runner.outcome(example.call)
        lazy.settle()
        with runner.state.preserved(runner.device):
            before, call = PythonState(runner.module.modules()), example.call.copy()
            named = call.named()
            later = runner.effects(call.apply(runner.function, named), named)
            if before.assignments() != {} or compare(later, first).problem:
                return False
    return True
