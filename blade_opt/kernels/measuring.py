"""Timing kernels inside a CUDA graph, where launches cost what they will when serving."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from blade_opt.errors import summarize
from blade_opt.ir.nodes import tensors_in
from blade_opt.ir.program import call_target, interpret
from blade_opt.runtime.cuda_graphs import GraphStore
from blade_opt.shape_infer.watching import storage_key
from blade_opt.timing import taking_turns

Launch = Callable[[], object]
_MOST_ROUNDS, _ALIKE = 4, 1.02
_log = logging.getLogger(__name__)


class CaptureFailedError(RuntimeError):
    """The launches cannot be part of a CUDA graph."""


def microseconds(launches: Sequence[Launch], graphs: GraphStore, repeats: int = 3) -> float:
    """Of all the launches, one after another. Raises CaptureFailedError."""

    def run() -> list[torch.Tensor]:
        for launch in launches:
            launch()
        return []

    try:
        graph = graphs.capture(run, []).graph
    except RuntimeError as error:
        _log.info("Some kernels cannot be timed in a CUDA graph: %s", summarize(error))
        raise CaptureFailedError from error
    stream = torch.cuda.current_stream(graphs.device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]

    def replays() -> list[float]:
        for mark in marks:
            graph.replay()
            mark.record(stream)
        stream.synchronize()
        return [a.elapsed_time(b) * 1e3 for a, b in pairwise(marks)]

    with taking_turns(graphs.device):
        return undisturbed(replays)


def undisturbed(measure: Callable[[], list[float]]) -> float:
    """The least time, once a second one confirms it. Delays by other work seldom come out alike."""
    times: list[float] = []
    for _ in range(_MOST_ROUNDS):
        times = sorted(times + measure())
        if times[1] <= times[0] * _ALIKE:
            break
    return times[0]


def share_of_other_ops(
    graph: fx.Graph, sample: Sequence[torch.Tensor], device: torch.device
) -> float:
    """How much of the graph's time is spent outside blade_opt's own kernels."""
    every: list[Launch] = []
    others: list[Launch] = []

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        every.append(partial(call_target, node, args, kwargs))
        made = every[-1]()
        given = set(map(storage_key, tensors_in(args)))
        is_new = any(storage_key(each) not in given for each in tensors_in(made))
        if is_new and getattr(node.target, "namespace", None) != "blade_opt":
            others.append(every[-1])
        return made

    interpret(graph, sample, step)
    graphs = GraphStore(device)
    return microseconds(others, graphs) / microseconds(every, graphs) if others else 0.0
