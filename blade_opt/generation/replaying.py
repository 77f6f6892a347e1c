"""Decoding on the GPU: one CUDA graph to start, and one for a step with its choice of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blade_opt.generation.decoding import Decoding, Job, Regions
from blade_opt.generation.spec import Spec
from blade_opt.runtime.cuda_graphs import GraphStore, Replay
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.runtime.stretch import Layout, Stretch

_STEPS_PER_CHECK = 4


class _Pinned:
    """An optimized module at one set of shapes, for use inside a CUDA graph of the caller's."""

    def __init__(self, fast: Any) -> None:
        self._fast = fast
        self._run: Callable[[], Any] | None = None
        self.layouts: list[Layout] = []

    def __call__(self, *args: Any) -> Any:
        """Every call must pass the same tensors. The first cannot be made during a capture."""
        if self._run is None:
            self._run = self._bind(args)
        return self._run()

    def _bind(self, args: tuple[Any, ...]) -> Callable[[], Any]:
        entry = self._fast.forward
        variant, leaves = entry.select(args, {}) if isinstance(entry, Dispatcher) else (None, [])
        if variant is None:  # the module was left to Torch
            return partial(self._fast.module, *args)
        stretches: list[Any] = [_pin(stretch, self.layouts) for stretch in variant.stretches]
        pinned = replace(variant, stretches=stretches)
        return partial(pinned.run, leaves)


def _pin(stretch: Stretch, used: list[Layout]) -> Callable[..., Sequence[Tensor]]:
    """Not a method: a reference cycle would keep a dropped graph's buffers alive."""
    engines: list[Callable[..., Sequence[Tensor]]] = []

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        if not engines:
            used.append(stretch.layout_for(tuple(each.shape for each in inputs)))
            engines.append(used[-1].for_capture())
        return engines[0](*inputs)

    return run


class ReplayedDecoding(Decoding):
    """Launches kernel by kernel until `capture` is called."""

    def __init__(self, job: Job, regions: Regions, spec: Spec, device: torch.device) -> None:
        super().__init__(job, regions, spec, device)
        self._graphs: list[tuple[Replay, _Pinned]] = []
        self._open = torch.empty(self.search.open.shape, dtype=torch.long, pin_memory=True)
        self._copied = torch.cuda.Event()
        self._asked = False

    @property
    def captured(self) -> bool:
        return bool(self._graphs)

    def capture(self, store: GraphStore) -> None:
        """Call after `load`. Raises Miss, or RuntimeError if some part cannot be captured."""
        regions = self.regions
        encoder, step = _Pinned(regions.encoder), _Pinned(regions.step)
        self.regions = replace(regions, encoder=encoder, step=step)
        try:
            start = store.capture(lambda: Decoding.start(self) or [], [])  # type: ignore[func-returns-value]
            advance = store.capture(lambda: Decoding.advance(self, 0) or [], [])  # type: ignore[func-returns-value]
        finally:
            self.regions = regions
        # `run` refers to this object, and the cycle would keep its buffers from being freed.
        self._graphs = [(replace(start, run=encoder), encoder), (replace(advance, run=step), step)]

    def start(self) -> None:
        self._asked = False
        self._replay(0) if self._graphs else super().start()

    def advance(self, done: int) -> None:
        self._replay(1) if self._graphs else super().advance(done)

    def _replay(self, index: int) -> None:
        replay, pinned = self._graphs[index]
        replay.graph.replay()
        for layout in pinned.layouts:
            layout.count()

    def is_finished(self, done: int) -> bool:
        """Reads the answer asked for some steps ago, so the GPU has work while the host waits."""
        if done % _STEPS_PER_CHECK or done < self.search.settings.min_length:
            return False
        if self._asked:
            self._copied.synchronize()
            if not self._open.any():
                return True
        self._open.copy_(self.search.open, non_blocking=True)
        self._copied.record()
        self._asked = True
        return False
