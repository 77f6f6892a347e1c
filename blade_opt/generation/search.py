"""The state of a search, its logits rules, and greedy or sampled choice of tokens.

Every tensor keeps its shape and address, and the host reads none, so a step fits in a CUDA graph.
"""

import math

import torch
from torch import Tensor

from blade_opt.generation.settings import Settings


class Search:
    """Follows each row on its own. Tensors are [batch, width], or [batch, width, time]."""

    def __init__(
        self, settings: Settings, batch: int, capacity: int, vocabulary: int, device: torch.device
    ) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        rows = (batch, settings.width)
        self.tokens = torch.zeros(rows, dtype=torch.long, device=device)  # the step's input
        self.position = torch.zeros_like(self.tokens)  # of those tokens; alike in all rows
        self.lengths = torch.zeros_like(self.tokens)  # of the outputs
        self.open = torch.zeros_like(self.tokens)  # 1 while more steps can change the output
        self.history = self.tokens.new_zeros(*rows, capacity)
        self.times = torch.arange(capacity, device=device)
        own_row = torch.arange(settings.width, dtype=torch.int32, device=device)
        self.ancestry = own_row[:, None].repeat(batch, 1, capacity)
        self.is_end = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self.is_end[list(settings.end_tokens)] = True
        self.limits = self.tokens.new_zeros(2)  # min_length, max_length
        self._warps = torch.zeros(2, device=device)  # temperature, 1 - top_p
        self._loaded: tuple[float, ...] = ()

    def load(self, settings: Settings) -> None:
        """Takes over the values in which equal settings may differ."""
        values = settings.min_length, settings.max_length, settings.temperature, 1 - settings.top_p
        self.settings = settings
        if values != self._loaded:
            self.limits.copy_(torch.tensor(values[:2]))
            self._warps.copy_(torch.tensor(values[2:]))
            self._loaded = values

    def reset(self) -> None:
        self.tokens.fill_(self.settings.start_token)
        self.history[..., 0].fill_(self.settings.start_token)
        self.position.zero_()
        self.lengths.fill_(1)
        self.open.fill_(1)

    def advance(self, logits: Tensor) -> None:
        """Appends a token to each row, given logits of [rows, vocabulary]."""
        scores = self.ruled(logits.float())
        chosen = self._draw(scores) if self.settings.sampling else scores.argmax(1)
        chosen = chosen.view_as(self.tokens)
        self.lengths += self.open
        self.append(chosen.masked_fill(self.open == 0, self.settings.pad_token or 0))
        self.open.masked_fill_(self.is_end[chosen], 0)

    def append(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.position += 1
        self.history.scatter_(2, self.position[..., None], tokens[..., None])

    def result(self) -> Tensor:
        return self.history.flatten(0, 1)[:, : int(self.lengths.max())].clone()

    def ruled(self, scores: Tensor) -> Tensor:
        """The scores after each logits rule, in transformers' order."""
        settings, history = self.settings, self.history.flatten(0, 1)
        length = self.position.view(-1, 1) + 1
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.where(self.times < length, history, settings.start_token)
            old = scores.gather(1, seen)
            scores = scores.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))
        if 0 < (size := settings.ngram) <= len(self.times):
            ngrams = history.unfold(1, size, 1)
            latest = history.gather(1, (length - size + 1 + self.times[: size - 1]).clamp(min=0))
            repeats = (ngrams[..., :-1] == latest[:, None]).all(2) & (
                self.times[size - 1 :] < length
            )
            scores = scores.scatter_add(1, ngrams[..., -1], torch.where(repeats, -math.inf, 0.0))
        scores = scores.masked_fill(self.is_end & (length[0] < self.limits[0]), -math.inf)
        if settings.forced_first is not None:
            scores = _forced(scores, settings.forced_first, length == 1)
        if settings.forced_last is not None:
            scores = _forced(scores, settings.forced_last, length + 1 == self.limits[1])
        return scores

    def _draw(self, scores: Tensor) -> Tensor:
        scores = scores / self._warps[0]
        if self.settings.top_k:
            least = scores.topk(self.settings.top_k).values[:, -1:]
            scores = scores.masked_fill(scores < least, -math.inf)
        if self.settings.nucleus:
            ascending, order = scores.sort()
            tail = ascending.softmax(1).cumsum(1) <= self._warps[1]
            tail[:, -1].fill_(False)
            scores = scores.masked_fill(tail.scatter(1, order, tail), -math.inf)
        # The draw that torch.multinomial makes, from the same random numbers, without its checks.
        return (scores.softmax(1) / torch.empty_like(scores).exponential_()).argmax(1)


def _forced(scores: Tensor, token: int, now: Tensor) -> Tensor:
    only = torch.full_like(scores[0], -math.inf)
    only[token].fill_(0)
    return torch.where(now, only, scores)
