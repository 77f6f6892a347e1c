"""Carrying the ranges of a module's inputs to the functions inside it.

A probe reruns a sample at a corner of the range on fake tensors, which have shapes and no values.
Wherever the program reads a value, the probe is given what the real run read, so it takes the
same branches. Sizes that depend on data are scaled with the corner, which gives them headroom.
"""

import inspect
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from blade_opt.calls import Call, Kind, Shapes, volume
from blade_opt.ir.nodes import aten, tensors_in
from blade_opt.ir.sizes import Range, hull
from blade_opt.shape_infer.observed import Example, Group, Observed
from blade_opt.shape_infer.watching import Trail, Watch, reads_value

HEADROOM = 2  # for sizes that depend on data
_LOOP_HEADROOM, _LEAST_LOOP_STEPS = 4, 64
_LEAST_COUNT = 4  # smaller lengths are too often equal by chance
_MAX_MIXED_CORNERS = 3
_INDEXING = (aten.embedding, aten.index, aten.gather, aten.index_select)

Run = Callable[[Call, bool], object]  # runs the outer program; the flag says on fake tensors
_log = logging.getLogger(__name__)


class Recorder:
    """Collects the calls of one inner function."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.signature = signature
        self.observed = Observed()
        self.probing = False
        self.latest: list[tuple[Kind, Shapes]] = []  # during the current outer run
        self.reached: dict[Kind, list[Shapes]] = defaultdict(list)

    def record(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with torch._C._DisableTorchDispatch():
            call = Call.bind(self.signature, args, kwargs)
            if not self.probing:
                self.observed.add(call)
        self.latest.append((call.kind, call.shapes))

    def end_run(self) -> list[tuple[Kind, Shapes]]:
        latest, self.latest = self.latest, []
        for kind in {kind for kind, _ in latest}:
            run = [shapes for each, shapes in latest if each == kind]
            self.reached[kind] += [hull(run).min, _with_loop_headroom(run)]
        return latest

    def widen_counts(self, calls: list[tuple[Kind, Shapes]], counts: set[int]) -> None:
        """A probe may leave a branch on a count, so a length equal to one gets headroom here."""
        for kind, shapes in calls:
            places = [
                (i, 0) for i, s in enumerate(shapes) if kind.leaves[i] and s and s[0] in counts
            ]
            if places := [(i, d) for i, d in places if shapes[i][d] > _LEAST_COUNT]:
                self.reached[kind].append(with_sizes(shapes, dict.fromkeys(places, 1)))
                roomy = {(i, d): HEADROOM * shapes[i][d] for i, d in places}
                self.reached[kind].append(with_sizes(shapes, roomy))


def _with_loop_headroom(run: list[Shapes]) -> Shapes:
    """The largest sizes of a run, with room for more steps where one grows step by step."""

    def largest(sizes: tuple[int, ...]) -> int:
        steps = {after - before for before, after in pairwise(sizes)}
        grows = steps and min(steps) > 0 and (max(steps) <= 4 or len(steps) == 1 < len(sizes) - 1)
        return max(_LOOP_HEADROOM * sizes[-1], _LEAST_LOOP_STEPS) if grows else max(sizes)

    return tuple(tuple(map(largest, zip(*shapes))) for shapes in zip(*run))


def record_inside(run: Run, outer: Observed, recorders: Sequence[Recorder]) -> None:
    """Fills each recorder with its function's real calls, and sets their ranges."""
    for group in outer.groups.values():
        for example in group.examples:
            watch = Watch(frozenset(), lambda tensor: None)
            with watch:
                run(example.call, False)
            real = [recorder.end_run() for recorder in recorders]
            for recorder, calls in zip(recorders, real):
                recorder.widen_counts(calls, watch.counts)
            if example in group.branches:
                for corner, scale in _corners(group, example, watch):
                    _probe(run, example, corner, Replay(watch, scale), recorders, real)
    for recorder in recorders:
        for kind, group in recorder.observed.groups.items():
            group.ranges = [hull(recorder.reached[kind], group.seen_range().opt)]


def _corners(group: Group, example: Example, watch: Watch) -> Iterator[tuple[Shapes, float]]:
    """Shapes to probe, each with the factor for sizes that depend on data."""
    own = example.call.shapes
    for extent in group.ranges:
        if extent.min == extent.max == own and not watch.data_sizes:
            continue
        yield extent.min, 0
        yield extent.max, HEADROOM * max(1, volume(extent.max) / max(1, volume(own)))
        axes = varying_axes(extent)
        if len(axes) > 1 and example is group.branches[0]:
            for axis in axes[-_MAX_MIXED_CORNERS:]:
                yield with_sizes(extent.min, {p: extent.max[p[0]][p[1]] for p in axis}), 1


Place = tuple[int, int]  # a leaf, and a dimension of it


def varying_axes(extent: Range) -> list[list[Place]]:
    """The sizes that vary, grouped where they seem to move together."""
    axes = defaultdict(list)
    for leaf, (lows, highs) in enumerate(zip(extent.min, extent.max)):
        for dim, (low, high) in enumerate(zip(lows, highs)):
            if low != high:
                axes[dim, low, high].append((leaf, dim))
    return list(axes.values())


def with_sizes(shapes: Shapes, sizes: dict[Place, int]) -> Shapes:
    return tuple(
        tuple(sizes.get((leaf, dim), size) for dim, size in enumerate(shape))
        for leaf, shape in enumerate(shapes)
    )


def _probe(
    run: Run,
    example: Example,
    corner: Shapes,
    replay: "Replay",
    recorders: Sequence[Recorder],
    real: list[list[tuple[Kind, Shapes]]],
) -> None:
    call = fake_call(example.call, corner, replay)
    for recorder in recorders:
        recorder.probing = True
    try:
        with replay:
            run(call, True)
    except Exception:  # the user's code may do anything with values, such as call NumPy
        _log.debug("A probe at %s stopped early.", corner, exc_info=True)
        # Ranges only decide speed, so a guess will do: a size equal to an input's follows it.
        moves = {
            (dim, size): moved
            for shape, target in zip(example.call.shapes, corner)
            for dim, (size, moved) in enumerate(zip(shape, target))
            if size != moved
        }
        for recorder, calls in zip(recorders, real):
            for kind, shapes in calls[len(recorder.latest) :]:
                guess = tuple(tuple(moves.get(at, at[1]) for at in enumerate(s)) for s in shapes)
                recorder.reached[kind].append(guess)
    for recorder in recorders:
        recorder.probing = False
        recorder.end_run()


def fake_call(call: Call, shapes: Shapes, replay: "Replay") -> Call:
    with torch.utils._python_dispatch._disable_current_modes(), replay.fake_mode:
        return call.with_leaves(
            [
                shape[0] if isinstance(leaf, int) else torch.empty(shape, **_options(leaf))
                for leaf, shape in zip(call.leaves, shapes)
            ]
        )


def _options(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


class Replay(TorchDispatchMode):
    """Answers a fake run's questions about data from a real run."""

    def __init__(self, watch: Watch, scale: float, reads_values: bool = True) -> None:
        super().__init__()
        self._reads_values = reads_values
        self._outcomes, self._scale = watch.outcomes, scale
        self._turns: Counter[Any] = Counter()
        self._trail = Trail()
        # TorchScript's `tolist` reads memory directly, which must raise instead of crashing.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        site = self._trail.site(op)
        key = site if op in self._outcomes and site in self._outcomes else op
        recorded = self._outcomes.get(key)
        outcome = recorded[self._turns[key] % len(recorded)] if recorded else None
        self._turns[key] += 1
        fake = any(isinstance(tensor, FakeTensor) for tensor in tensors_in((args, kwargs)))
        # What follows from sizes alone stays real, so no fake tensor lands in a cache of the
        # user's. A real index could run past its table, which on a GPU ends the process.
        if not fake and op.overloadpacket not in _INDEXING:
            return op(*args, **kwargs)
        if reads_value(op):
            if not recorded or not self._reads_values:
                raise RuntimeError(f"{op} needs a value")
            return outcome
        with self.fake_mode:
            result = op(*args, **kwargs)
            if outcome is None:
                return result
            shapes = iter(outcome)
            return tree_map_only(torch.Tensor, lambda t: self._sized(t, next(shapes)), result)

    def _sized(self, fake: torch.Tensor, real: Sequence[int]) -> torch.Tensor:
        def size(symbolic: Any, seen: int) -> int:
            if isinstance(symbolic, int):
                return symbolic
            most = symbolic.node.shape_env.bound_sympy(symbolic.node.expr).upper
            return int(min(max(1, round(seen * self._scale)), most))

        if all(isinstance(each, int) for each in fake.shape):
            return fake
        return torch.empty(list(map(size, fake.shape, real)), **_options(fake))
