"""Timing each implementation of each tunable op on real inputs, and keeping the fastest."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from torch import fx

from blade_opt.calls import shapes_of, volume
from blade_opt.compare import Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.ir.nodes import tensors_in
from blade_opt.ir.program import compile_graph, interpret
from blade_opt.kernels.measuring import CaptureFailedError, Launch, microseconds
from blade_opt.kernels.registry import CHOICES, Implementation, Tunable, tuning
from blade_opt.runtime.cuda_graphs import GraphStore

_SAME_SIZE = 1.2  # sizes within this ratio share a choice
_LAUNCHES = 12  # per timing, over as many layers' weights, so that they come from memory
_WIDEST_GAP = 1.8  # the ratio of two timed sizes with different winners
_RUNNERS_UP = 4  # of each problem, to try in the whole graph
_CLOSE = 1.35  # their greatest ratio to the winner
_WHOLE_REPEATS, _CLEAR_GAIN = 6, 0.998
_LONGEST_REFINED = 2000  # microseconds; a longer graph has long kernels, which time well alone
_COMPILERS = 8
_log = logging.getLogger(__name__)
Calls = list[tuple[Any, ...]]
Problem = tuple[str, int]
Times = dict[int, float]  # microseconds, by the index of the implementation
Problems = dict[Problem, tuple[Tunable, Calls]]


def tune(graph: fx.Graph, samples: Sequence[Sequence[torch.Tensor]], device: torch.device) -> None:
    graphs, program = GraphStore(device), compile_graph(graph)
    for sample in samples:
        problems = _untimed_problems(graph, sample)
        _compile(problems, device)
        times = {problem: _choose(problem, *found, graphs) for problem, found in problems.items()}
        with suppress(CaptureFailedError):
            _refine(partial(program, *sample), times, graphs)
    if len(samples) > 1:
        _fill_gaps(graph, max(samples, key=lambda each: volume(shapes_of(each))), graphs)


def compile_kernels(
    graph: fx.Graph, samples: Sequence[Sequence[torch.Tensor]], device: torch.device
) -> None:
    """The part of `tune` that times nothing."""
    for sample in samples:
        _compile(_untimed_problems(graph, sample), device)


def _choose(problem: Problem, tunable: Tunable, calls: Calls, graphs: GraphStore) -> Times:
    times = {}
    for index, implementation in enumerate(tunable.implementations):
        if _agrees(tunable, implementation, calls[0]):
            launches = [partial(implementation, *args) for args in islice(cycle(calls), _LAUNCHES)]
            with suppress(CaptureFailedError):
                times[index] = microseconds(launches, graphs) / _LAUNCHES
    CHOICES.setdefault(problem[0], {})[problem[1]] = min(times, key=times.__getitem__, default=0)
    _log.debug("%s at %d: %s", *problem, {index: round(t, 1) for index, t in times.items()})
    return times


def _refine(whole: Launch, times: dict[Problem, Times], graphs: GraphStore) -> None:
    """Tries each runner-up in the whole graph. A short kernel's time depends on its neighbours."""
    close = [(problem, index) for problem in times for index in _runners_up(times[problem])]
    if not close or (best := microseconds([whole], graphs, _WHOLE_REPEATS)) > _LONGEST_REFINED:
        return
    for (name, size), index in close:
        kept, CHOICES[name][size] = CHOICES[name][size], index
        time = microseconds([whole], graphs, _WHOLE_REPEATS)
        if time < best * _CLEAR_GAIN:
            _log.debug(
                "%s at %d: %d takes the whole from %.1f to %.1f", name, size, index, best, time
            )
            best = time
        else:
            CHOICES[name][size] = kept


def _runners_up(times: Times) -> list[int]:
    ranked = sorted(times, key=times.__getitem__)
    return [
        index for index in ranked[1 : 1 + _RUNNERS_UP] if times[index] <= times[ranked[0]] * _CLOSE
    ]


def _fill_gaps(graph: fx.Graph, largest: Sequence[torch.Tensor], graphs: GraphStore) -> None:
    """Between sampled sizes with different winners, finds where the one gives way to the other."""
    for (name, most), (tunable, calls) in _problems(graph, largest).items():
        while tunable.by_rows and (rows := _in_a_gap(CHOICES[name], most)):
            fewer = [tunable.with_fewer_rows(args, rows) for args in calls]
            _compile({(name, rows): (tunable, fewer)}, graphs.device)
            _choose((name, rows), tunable, fewer, graphs)


def _in_a_gap(choices: dict[int, int], most: int) -> int | None:
    for low, high in pairwise(sorted(choices)):
        middle = math.isqrt(low * high)
        if choices[low] != choices[high] and high > low * _WIDEST_GAP and low < middle < most:
            return middle
    return None


def _compile(problems: Problems, device: torch.device) -> None:
    """Runs each tile size of a Triton kernel once, side by side, since that compiles it."""
    first_calls: dict[Implementation, Calls] = defaultdict(list)
    for tunable, calls in problems.values():
        for implementation in tunable.implementations:
            if isinstance(implementation, partial):
                first_calls[implementation].append(calls[0])

    def run(implementation: Implementation) -> None:
        for args in first_calls[implementation]:
            with suppress(Exception), tuning.trying():  # `_agrees` meets it again, and logs it
                implementation(*args)

    torch.cuda.synchronize(device)
    with ThreadPoolExecutor(_COMPILERS) as pool:
        list(pool.map(run, first_calls))
    torch.cuda.synchronize(device)


def _untimed_problems(graph: fx.Graph, sample: Sequence[torch.Tensor]) -> Problems:
    def is_timed(name: str, size: int) -> bool:
        return any(1 / _SAME_SIZE <= size / at <= _SAME_SIZE for at in CHOICES.get(name, ()))

    return {key: found for key, found in _problems(graph, sample).items() if not is_timed(*key)}


def _problems(graph: fx.Graph, sample: Sequence[torch.Tensor]) -> Problems:
    """Each with the arguments of its first calls, which bounds the memory that tuning holds."""
    found: Problems = {}

    def note(tunable: Tunable, problem: Problem, args: tuple[Any, ...]) -> None:
        calls = found.setdefault(problem, (tunable, []))[1]
        calls += [args] if len(calls) < _LAUNCHES else []

    tuning.note = note
    try:
        interpret(graph, sample)
    finally:
        tuning.note = None
    return found


def _agrees(tunable: Tunable, implementation: Implementation, args: tuple[Any, ...]) -> bool:
    """Also on a NaN, which a library's fused activation might turn into zero."""
    spoiled = args[0].clone()
    spoiled[(0,) * spoiled.dim()] = torch.full((), math.nan, device=spoiled.device)
    try:
        for given in (args, (spoiled, *args[1:])):
            with tuning.trying():
                actual = implementation(*given)
            expected = tunable.implementations[0](*given)
            narrow = any(tensor.dtype.itemsize == 1 for tensor in tensors_in((args, actual)))
            widened = [
                [tensor.float() for tensor in tensors_in(each)] for each in (actual, expected)
            ]
            limit = 0.15 if narrow else Tolerance().limit(args[0].dtype) / 2
            if problem := compare(widened[0], widened[1], Tolerance(limit)).problem:
                _log.debug("%s: %s", implementation, problem)
                return False
    except NotImplementedError:
        return False
    except Exception as error:  # the libraries' errors share no base class
        too_large = type(error).__name__ == "OutOfResources"  # for this GPU
        level = logging.DEBUG if too_large else logging.WARNING
        _log.log(level, "The kernel %s is not used: %s", implementation, summarize(error))
        return False
    return True
