"""The time that calls spend in each cluster, and in each op left in Torch."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import op_name, origin
from blade_opt.ir.program import compile_graph
from blade_opt.plan import Cluster, Origin, Profile, Timed
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Session
from blade_opt.runtime.stepping import Stepper
from blade_opt.runtime.stretch import Layout, Stretch
from blade_opt.timing import percentile

Key = tuple[str, Origin | None]
_WHOLE: Key = ("blade_opt call", None)


def measure(session: Session, calls: Sequence[Callable[[], object]], rounds: int = 5) -> Profile:
    """Medians over the rounds. Each step is a range for `torch.profiler`, and for NVTX on a GPU."""
    ours = _Timer(session).medians(calls, rounds)
    # In rounds of its own, since rivals that alternate evict each other's weights from the cache.
    rival = _TorchTimer(session)
    torchs = rival.medians(calls, rounds)
    whole = ours.pop(_WHOLE) + sum(ours.values())
    steps = [
        Timed(*key, spent, torchs.get(key) if key[0] in rival.replaced else None)
        for key, spent in ours.items()
    ]
    return Profile(whole, steps)


class _Timer(Stepper):
    prefix = ""

    def medians(self, calls: Sequence[Callable[[], object]], rounds: int) -> dict[Key, float]:
        totals: list[Counter[Key]] = []
        with self.installed(), torch.no_grad():
            for _ in range(1 + rounds):  # the first loads kernels and fills caches
                self._spent: Counter[Key] = Counter()
                for call in calls:
                    with self._timing(_WHOLE):
                        call()
                self._spent[_WHOLE] -= self._spent.total() - self._spent[_WHOLE]  # leaves the rest
                totals.append(self._spent)
        keys = dict.fromkeys(key for each in totals for key in each)
        return {key: percentile([each[key] for each in totals[1:]]) / len(calls) for key in keys}

    def op(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        free = node.target is operator.getitem
        with nullcontext() if free else self._timing((op_name(node), origin(node))):
            return super().op(node, args, kwargs)

    def cluster(self, cluster: Cluster, engine: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        with self._timing((cluster.name, None)):
            return engine(*inputs)

    @contextmanager
    def _timing(self, key: Key) -> Iterator[None]:
        on_gpu = self.session.device.type == "cuda"
        label = f"{self.prefix}{key[0]} {key[1].source if key[1] else ''}".strip()
        nvtx = torch.cuda.nvtx.range("{}", label) if on_gpu else nullcontext()
        with torch.profiler.record_function(label), nvtx:
            start = time.perf_counter()
            yield
            if on_gpu:
                torch.cuda.current_stream(self.session.device).synchronize()
            self._spent[key] += (time.perf_counter() - start) * 1e3  # type: ignore[assignment]


class _TorchTimer(_Timer):
    """Runs Torch's own ops in a cluster's place, where it is known which those are."""

    prefix = "in Torch: "

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        sources = session.plain_sources()
        self._programs = {name: compile_graph(source.graph) for name, source in sources.items()}
        self.replaced = set(sources)

    def layout(self, stretch: Stretch, layout: Layout, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(layout.clusters) != 1 or layout.fallbacks:
            return super().layout(stretch, layout, inputs)
        self.replaced.add(layout.clusters[0].name)
        return super().cluster(layout.clusters[0], stretch.torch_layout, inputs)

    def cluster(self, cluster: Cluster, engine: Engine, inputs: Sequence[Any]) -> Sequence[Any]:
        return super().cluster(cluster, self._programs.get(cluster.name, engine), inputs)
