# mypy: allow-untyped-defs
"""From logits to each row's best few tokens, by the rules of `Search.ruled`.

A row's vocabulary is cut into chunks that are searched side by side, and each keeps its own best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blade_opt.generation.search import Search
from blade_opt.kernels.triton.launch import launch, wait_for_inputs

_CHUNK = 2048
_TIMES = 128  # of the history, read at once


@triton.jit
def _chunk_of(logits, stride, tokens, VOCABULARY: tl.constexpr):
    own = logits + tl.program_id(0).to(tl.int64) * stride
    return tl.load(own + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=["capacity"])
def _survey(
    logits, stride, positions, history, peaks, totals, seen, banned, capacity,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, TIMES: tl.constexpr, NGRAM: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Finds each chunk's share of the softmax, and marks tokens that the history speaks against.

    A mark is the current length, so those of earlier steps lapse without being cleared.
    """
    wait_for_inputs(OVERLAP)
    row, chunk = tl.program_id(0), tl.program_id(1)
    first = row.to(tl.int64) * VOCABULARY
    if peaks is not None:
        tokens = chunk * CHUNK + tl.arange(0, CHUNK)
        scores = _chunk_of(logits, stride, tokens, VOCABULARY)
        peak = tl.maximum(tl.max(scores, 0), -1e30)
        tl.store(peaks + row * tl.num_programs(1) + chunk, peak)
        tl.store(totals + row * tl.num_programs(1) + chunk, tl.sum(tl.exp(scores - peak), 0))
    if seen is not None or banned is not None:
        length = tl.load(positions + row).to(tl.int32) + 1
        own = history + row * capacity
        start = chunk * TIMES
        while start < length:
            times = start + tl.arange(0, TIMES)
            written = tl.load(own + times, times < length, 0)
            if seen is not None:
                tl.store(seen + first + written, length, times < length)
            if banned is not None:
                repeats = (times < length) & (times >= NGRAM - 1)
                for back in range(1, NGRAM):
                    latest = tl.load(own + tl.maximum(length - back, 0))
                    repeats &= tl.load(own + times - back, repeats, 0) == latest
                tl.store(banned + first + written, length, repeats)
            start += tl.num_programs(1) * TIMES


@triton.jit(do_not_specialize=["forced_first", "forced_last"])
def _keep_best(
    logits, stride, positions, limits, is_end, peaks, totals, beam_scores, seen, banned,
    best_scores, best_tokens, penalty, forced_first, forced_last,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, KEEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, chunk, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    places = tl.arange(0, CHUNK)
    tokens = chunk * CHUNK + places
    known, at = tokens < VOCABULARY, row.to(tl.int64) * VOCABULARY + tokens
    scores = _chunk_of(logits, stride, tokens, VOCABULARY)
    length = tl.load(positions + row) + 1
    if peaks is not None:
        each = tl.arange(0, CHUNKS)
        chunk_peaks = tl.load(peaks + row * chunks + each, each < chunks, float("-inf"))
        peak = tl.max(chunk_peaks, 0)
        shares = tl.load(totals + row * chunks + each, each < chunks, 0) * tl.exp(
            chunk_peaks - peak
        )
        scores = scores - peak - tl.log(tl.sum(shares, 0))
    if seen is not None:
        penalized = tl.where(scores < 0, scores * penalty, scores / penalty)
        scores = tl.where(tl.load(seen + at, known, 0) == length, penalized, scores)
    if banned is not None:
        scores = tl.where(tl.load(banned + at, known, 0) == length, float("-inf"), scores)
    too_soon = (tl.load(is_end + tokens, known, 0) != 0) & (length < tl.load(limits))
    scores = tl.where(too_soon, float("-inf"), scores)
    forced = tl.where(length == 1, forced_first, -1)
    forced = tl.where((length + 1 == tl.load(limits + 1)) & (forced_last >= 0), forced_last, forced)
    scores = tl.where(forced < 0, scores, tl.where(tokens == forced, 0.0, float("-inf")))
    if beam_scores is not None:
        scores += tl.load(beam_scores + row)
    for rank in range(KEEP):
        best, place = tl.max(scores, 0, return_indices=True)
        out = (row * chunks + chunk) * KEEP + rank
        tl.store(best_scores + out, best)
        tl.store(best_tokens + out, tl.minimum(chunk * CHUNK + place, VOCABULARY - 1))
        scores = tl.where(places == place, float("-inf"), scores)


class Shortlist:
    """`scores` and `tokens` are [rows, chunks, keep]. With `beam_scores`, scores are totals."""

    def __init__(self, search: Search, keep: int, beam_scores: Tensor | None = None) -> None:
        settings, rows, device = search.settings, search.tokens.numel(), search.tokens.device
        self._chunk = min(_CHUNK, triton.next_power_of_2(search.vocabulary))
        self._grid = rows, triton.cdiv(search.vocabulary, self._chunk)
        self._beam_scores = beam_scores
        self.scores = torch.empty(*self._grid, keep, dtype=torch.float32, device=device)
        self.tokens = torch.empty_like(self.scores, dtype=torch.int32)
        self._softmax = [
            None if beam_scores is None else self.scores.new_empty(self._grid) for _ in range(2)
        ]
        self._marks = [
            self.tokens.new_empty(rows, search.vocabulary) if needed else None
            for needed in (settings.repetition_penalty != 1, settings.ngram > 0)
        ]

    def reset(self) -> None:
        for marks in self._marks:
            if marks is not None:
                marks.zero_()

    def fill(self, logits: Tensor, search: Search) -> None:
        settings = search.settings
        if any(each is not None for each in (*self._softmax, *self._marks)):
            launch(
                _survey, self._grid,
                logits, logits.stride(0), search.position, search.history, *self._softmax,
                *self._marks, len(search.times), search.vocabulary, self._chunk, _TIMES,
                settings.ngram,
            )  # fmt: skip
        forced = (-1 if t is None else t for t in (settings.forced_first, settings.forced_last))
        launch(
            _keep_best, self._grid,
            logits, logits.stride(0), search.position, search.limits, search.is_end,
            *self._softmax, self._beam_scores, *self._marks, self.scores, self.tokens,
            settings.repetition_penalty, *forced, search.vocabulary, self._chunk,
            triton.next_power_of_2(self._grid[1]), self.scores.shape[2],
        )  # fmt: skip
