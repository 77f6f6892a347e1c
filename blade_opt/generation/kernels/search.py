# mypy: allow-untyped-defs
"""`Search.advance` in two or three kernels and `BeamSearch.advance` in three, on the same state."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.generation.beams import UNUSED, BeamSearch
from blade_opt.generation.kernels.shortlist import Shortlist
from blade_opt.generation.search import Search
from blade_opt.kernels.triton.launch import launch, wait_for_inputs

_UNUSED = tl.constexpr(UNUSED)
_TIMES = 128  # of the history, moved at once


@triton.jit(do_not_specialize=["capacity", "pad"])
def _advance_rows(
    best_scores, best_tokens, is_end, tokens, positions, lengths, opens, history, capacity, pad,
    COUNT: tl.constexpr, PLACES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, places = tl.program_id(0), tl.arange(0, PLACES)
    scores = tl.load(best_scores + row * COUNT + places, places < COUNT, float("-inf"))
    chosen = tl.load(best_tokens + row * COUNT + tl.minimum(tl.argmax(scores, 0), COUNT - 1))
    is_open, position = tl.load(opens + row), tl.load(positions + row) + 1
    length = tl.load(lengths + row) + is_open
    token = tl.where(is_open != 0, chosen, pad)
    tl.store(tokens + row, token)
    tl.store(history + row * capacity + position, token)
    tl.store(positions + row, position)
    tl.store(lengths + row, length)
    tl.store(opens + row, tl.where(tl.load(is_end + chosen) != 0, 0, is_open))


@triton.jit
def _ranks(scores, order):
    """Each score's place from the best down. Of equal ones, the earlier comes first."""
    other, own = scores[None, :], scores[:, None]
    ahead = (other > own) | ((other == own) & (order[None, :] < order[:, None]))
    return tl.sum(ahead.to(tl.int32), 1)


@triton.jit
def _taken(chosen, values, otherwise):
    """For each row of `chosen`, the value at its one true column."""
    return tl.max(tl.where(chosen, values[None, :], otherwise), 1)


@triton.jit(do_not_specialize=["capacity"])
def _advance_beams(
    best_scores, best_tokens, is_end, limits, divisors, tokens, positions, lengths, opens,
    history, ancestry, beam_scores, results, result_scores, capacity,
    WIDTH: tl.constexpr, BEAMS: tl.constexpr, KEEP: tl.constexpr, SLOTS: tl.constexpr,
    COUNT: tl.constexpr, PLACES: tl.constexpr, TIMES: tl.constexpr,
    STOPS_WHEN_FULL: tl.constexpr, HOPES_FOR_LENGTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program per prompt. BEAMS, SLOTS and PLACES pad WIDTH, KEEP and COUNT to powers of 2."""
    wait_for_inputs(OVERLAP)
    prompt = tl.program_id(0)
    beams, slots, places = tl.arange(0, BEAMS), tl.arange(0, SLOTS), tl.arange(0, PLACES)
    first, real = prompt * WIDTH, beams < WIDTH
    rows = first + beams
    position = tl.load(positions + first).to(tl.int32)
    is_open, max_length = tl.load(opens + first) != 0, tl.load(limits + 1)
    at_limit = position + 2 >= max_length
    divisor = tl.load(divisors + position + 1)

    # The prompt's best candidates, over all its beams.
    pool = tl.load(best_scores + prompt * COUNT + places, places < COUNT, float("-inf"))
    scores, found = tl.full((SLOTS,), float("-inf"), tl.float32), tl.zeros((SLOTS,), tl.int32)
    for rank in range(KEEP):
        best, place = tl.max(pool, 0, return_indices=True)
        scores = tl.where(slots == rank, best, scores)
        found = tl.where(slots == rank, tl.minimum(place, COUNT - 1), found)
        pool = tl.where(places == place, float("-inf"), pool)
    parents, candidates = found // (COUNT // WIDTH), tl.load(best_tokens + prompt * COUNT + found)
    ended = (tl.load(is_end + candidates) != 0) | at_limit

    # Those that go on.
    running = tl.where(ended, scores + _UNUSED, scores)
    goes_on = _ranks(running, slots)[None, :] == beams[:, None]
    next_scores = _taken(goes_on, running, float("-inf"))
    next_parents, next_tokens = _taken(goes_on, parents, 0), _taken(goes_on, candidates, 0)

    # The results: the first WIDTH slots hold those so far, the next WIDTH any that end now.
    is_old, arrivals = slots < WIDTH, slots[None, :] + WIDTH == slots[:, None]
    ending = tl.where(ended & is_open & is_old, scores / divisor, float("-inf"))
    merged = tl.load(result_scores + first + slots, is_old, 0)
    merged = tl.where(is_old, merged, _taken(arrivals, ending, float("-inf")))
    stays = _ranks(merged, slots)[None, :] == beams[:, None]
    kept_scores, sources = _taken(stays, merged, float("-inf")), _taken(stays, slots, 0)
    is_new, arrived = sources >= WIDTH, slots[None, :] + WIDTH == sources[:, None]
    ending_parents, ending_tokens = _taken(arrived, parents, 0), _taken(arrived, candidates, 0)
    kept_lengths = tl.load(lengths + first + sources, real & ~is_new, position + 2)

    start = 0
    while start <= position + 1:
        times = start + tl.arange(0, TIMES)[None, :]
        live, newest = real[:, None] & (times <= position + 1), times == position + 1
        inherited = (first + next_parents)[:, None] * capacity + times
        went_on = tl.where(newest, next_tokens[:, None], tl.load(history + inherited, live, 0))
        writers = tl.load(ancestry + inherited, live, 0)
        writers = tl.where(times == position, next_parents[:, None], writers)
        fresh = tl.load(history + (first + ending_parents)[:, None] * capacity + times, live, 0)
        fresh = tl.where(newest, ending_tokens[:, None], fresh)
        older = (first + sources)[:, None] * capacity + times
        kept = tl.where(
            is_new[:, None], fresh, tl.load(results + older, live & ~is_new[:, None], 0)
        )
        tl.debug_barrier()  # rows move in place, so every read comes before any write
        own = rows[:, None] * capacity + times
        tl.store(history + own, went_on, live)
        tl.store(ancestry + own, writers, live)
        tl.store(results + own, kept, live)
        start += TIMES

    if HOPES_FOR_LENGTH:
        divisor = tl.load(divisors + max_length - 1)
    worst = tl.min(tl.where(real, kept_scores, float("inf")), 0)
    closed = at_limit | (tl.max(next_scores, 0) / divisor <= worst)
    if STOPS_WHEN_FULL:
        closed |= worst > _UNUSED
    tl.store(opens + rows, (is_open & ~closed).to(tl.int64), real)
    tl.store(positions + rows, position + 1, real)
    tl.store(tokens + rows, next_tokens, real)
    tl.store(beam_scores + rows, next_scores, real)
    tl.store(result_scores + rows, kept_scores, real)
    tl.store(lengths + rows, kept_lengths, real)


class GreedyKernels(Search):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._best = Shortlist(self, 1)

    def reset(self) -> None:
        super().reset()
        self._best.reset()

    def advance(self, logits: Tensor) -> None:
        self._best.fill(logits, self)
        count = self._best.scores[0].numel()
        launch(
            _advance_rows, (self.tokens.numel(),),
            self._best.scores, self._best.tokens, self.is_end, self.tokens, self.position,
            self.lengths, self.open, self.history, len(self.times), self.settings.pad_token or 0,
            count, triton.next_power_of_2(count), num_warps=1,
        )  # fmt: skip


class BeamKernels(BeamSearch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._best = Shortlist(self, self.settings.candidates, self.scores)

    def reset(self) -> None:
        super().reset()
        self._best.reset()

    def advance(self, logits: Tensor) -> None:
        self._best.fill(logits, self)
        batch, width = self.tokens.shape
        sizes = (width, self.settings.candidates, self._best.scores.numel() // batch)
        launch(
            _advance_beams, (batch,),
            self._best.scores, self._best.tokens, self.is_end, self.limits, self.divisors,
            self.tokens, self.position, self.lengths, self.open, self.history, self.ancestry,
            self.scores, self.results, self.result_scores, len(self.times),
            *(n for size in sizes for n in (size, triton.next_power_of_2(size))), _TIMES,
            self.settings.early_stopping is True, self.hopes_for_length,
        )  # fmt: skip
