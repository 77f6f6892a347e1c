"""The buffers of one generation, and the loop that fills them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blade_opt.generation.beams import BeamSearch
from blade_opt.generation.search import Search
from blade_opt.generation.settings import Settings
from blade_opt.generation.spec import Spec, bucket
from blade_opt.kernels.registry import has_triton

SHORTEST = 2  # capture treats a size of 1 as a case of its own, so lengths are padded past it
_MAX_KERNEL_CANDIDATES = 24  # one program ranks them in its registers


@dataclass
class Regions:
    """The functions of generation/regions.py, optimized or not."""

    encoder: Callable[..., Any]
    step: Callable[..., Any]
    prefix: Callable[..., Any] | None
    kernels: bool  # whether `step` takes the whole cache, and finds its filled part itself


@dataclass(frozen=True)
class Job:
    """What the buffers and the CUDA graphs of a generation depend on."""

    settings: Settings
    batch: int
    prompt: int
    capacity: int

    @classmethod
    def of(cls, settings: Settings, batch: int, prompt: int, spec: Spec, rounded: bool) -> "Job":
        if rounded:
            prompt = bucket(prompt, spec.max_prompt)
        capacity = bucket(settings.max_length, spec.max_length)
        return cls(settings, batch, max(prompt, SHORTEST), capacity)


class Decoding:
    """Serves one call at a time: `load`, then `run`."""

    def __init__(self, job: Job, regions: Regions, spec: Spec, device: torch.device) -> None:
        self.job, self.regions, self._spec = job, regions, spec
        self.cached = job.settings.use_cache or regions.prefix is None
        self.search = _search_for(job, spec, device)
        self.ids = torch.zeros(job.batch, job.prompt, dtype=torch.long, device=device)
        self.mask = torch.ones_like(self.ids, dtype=torch.bool)
        prompt = (job.batch, spec.heads, job.prompt, spec.head_size)
        self.memory = [
            torch.empty(prompt, dtype=spec.dtype, device=device) for _ in range(2 * spec.layers)
        ]
        entry = (2 * spec.layers, job.batch, job.settings.width, spec.heads, spec.head_size)
        times = job.capacity if self.cached else 0
        self.cache = torch.empty(times, *entry, dtype=spec.dtype, device=device)
        self.cache[:SHORTEST].zero_()  # read, though masked, before they are written

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.cache, *self.memory))

    def load(self, ids: Tensor, mask: Tensor, settings: Settings) -> None:
        length = ids.shape[1]
        self.ids[:, :length] = ids
        self.mask[:, :length] = mask
        if length < self.job.prompt:
            self.mask[:, length:].zero_()
        self.search.load(settings)

    def start(self) -> None:
        torch._foreach_copy_(self.memory, self.regions.encoder(self.ids, self.mask))
        self.search.reset()

    def step_inputs(self, done: int) -> tuple[Any, ...]:
        search = self.search
        filled = self.job.capacity if self.regions.kernels else max(done, SHORTEST)
        ancestry, cache = search.ancestry[..., :filled].contiguous(), self.cache[:filled]
        return search.tokens, search.position, ancestry, cache, self.mask, self.memory

    def prefix_inputs(self, done: int) -> tuple[Any, ...]:
        most = min(self.job.capacity, self._spec.positions or self.job.capacity)
        length = bucket(done + 1, most) if self.ids.is_cuda else max(done + 1, SHORTEST)
        history = self.search.history[..., :length].contiguous()
        return history, self.search.position, self.mask, self.memory

    def logits(self, done: int) -> Tensor:
        """Runs the decoder, after `done` steps."""
        if not self.cached:
            assert self.regions.prefix is not None
            return self.regions.prefix(*self.prefix_inputs(done))
        logits, entry = self.regions.step(*self.step_inputs(done))
        self.cache.index_copy_(0, self.search.position[0, :1], entry[None])
        return logits[:, : self._spec.vocabulary]

    def advance(self, done: int) -> None:
        self.search.advance(self.logits(done))

    def is_finished(self, done: int) -> bool:
        """May lag behind, since further steps leave a finished search's result as it is."""
        return not self.search.open.any()

    def run(self, streamer: Any = None) -> Tensor:
        search = self.search
        self.start()
        if streamer is not None:
            streamer.put(search.tokens.view(-1, 1).to("cpu", copy=True))
        for done in range(1, search.settings.max_length):
            self.advance(done - 1)
            if streamer is not None:
                streamer.put(search.tokens.view(-1).to("cpu", copy=True))
                if not search.open.any():
                    break
            elif self.is_finished(done):
                break
        if streamer is not None:
            streamer.end()
        return search.result()


def _search_for(job: Job, spec: Spec, device: torch.device) -> Search:
    settings = job.settings
    kind: Any = BeamSearch if settings.beam_search else Search
    if (
        has_triton(device)
        and not settings.sampling
        and settings.candidates <= _MAX_KERNEL_CANDIDATES
    ):
        from blade_opt.generation.kernels.search import BeamKernels, GreedyKernels

        kind = BeamKernels if settings.beam_search else GreedyKernels
    return kind(settings, job.batch, job.capacity, spec.vocabulary, device)
