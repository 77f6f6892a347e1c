"""Handing each call its buffers: new ones on the CPU, kept ones with their graphs on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blade_opt.errors import summarize
from blade_opt.generation.decoding import SHORTEST, Decoding, Job, Regions
from blade_opt.generation.replaying import ReplayedDecoding
from blade_opt.generation.settings import Settings, resolve
from blade_opt.generation.spec import Spec
from blade_opt.kernels.registry import has_triton
from blade_opt.runtime.session import Miss, Session

_MAX_KEPT = 32  # sets of buffers, each with its two CUDA graphs
_MAX_KEPT_SHARE = 0.25  # of the GPU's memory


@dataclass(eq=False, kw_only=True)
class GenerationSession(Session):
    spec: Spec
    regions: Regions
    hot: list[dict[str, Any]]
    kept: dict[Job, ReplayedDecoding] = field(default_factory=dict)  # the latest used comes last
    capturable: bool = True

    def warm_up(self) -> None:
        if self.graphs is None:
            return
        with self.graphs.warming():
            for each in self.hot:
                settings = resolve(each["options"], self.spec.vocabulary, self.spec.positions)
                ids = torch.zeros(each["shape"], dtype=torch.long, device=self.device)
                with self.decoding(ids, ids == 0, settings):
                    pass

    @contextmanager
    def decoding(self, ids: Tensor, mask: Tensor, settings: Settings) -> Iterator[Decoding]:
        """Buffers that hold the prompts, for the caller alone."""
        job = Job.of(settings, len(ids), ids.shape[1], self.spec, rounded=self.graphs is not None)
        with torch.inference_mode(False), torch.no_grad():
            if self.graphs is None or not (self.regions.kernels and has_triton(self.device)):
                fresh = Decoding(job, self.regions, self.spec, self.device)
                fresh.load(ids, mask, settings)
                yield fresh
                return
            with self.graphs.lock, torch.cuda.device(self.device):
                self.graphs.join()
                try:
                    decoding = self.kept.pop(job, None) or self._allocate(job)
                    decoding.load(ids, mask, settings)
                    self._capture(decoding)
                    yield decoding
                    self.kept[job] = decoding
                finally:
                    self.graphs.leave()

    @contextmanager
    def oversized(self, ids: Tensor, mask: Tensor, settings: Settings) -> Iterator[Decoding]:
        """For sizes out of range, which the modules run in Torch and count for themselves."""
        job = Job(settings, len(ids), max(ids.shape[1], SHORTEST), settings.max_length)
        with torch.inference_mode(False), torch.no_grad():
            decoding = Decoding(job, self.regions, self.spec, self.device)
            decoding.load(ids, mask, settings)
            yield decoding

    def _allocate(self, job: Job) -> ReplayedDecoding:
        budget = _MAX_KEPT_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        while len(self.kept) >= _MAX_KEPT or sum(d.nbytes for d in self.kept.values()) > budget:
            torch.cuda.synchronize(self.device)  # they may have last run on another stream
            del self.kept[next(iter(self.kept))]
        return ReplayedDecoding(job, self.regions, self.spec, self.device)

    def _capture(self, decoding: ReplayedDecoding) -> None:
        assert self.graphs is not None
        allowed = self.graphs.may_capture(repeated=True)
        if decoding.captured or not decoding.cached or not self.capturable:
            return
        if not allowed:
            self.plan.note(
                "A call ran without CUDA graphs, which cannot be captured while other threads "
                "work. Pass such a call to blade_opt.warmup first."
            )
            return
        try:
            decoding.capture(self.graphs)
        except Miss:
            pass  # the call itself misses next, and is counted there
        except RuntimeError as error:
            self.capturable = False
            self.plan.note(f"The loop runs without its CUDA graph: {summarize(error)}")
