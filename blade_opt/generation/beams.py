"""Beam search that ranks and stops as transformers' does."""

import math

import torch
from torch import Tensor

from blade_opt.generation.search import Search
from blade_opt.generation.settings import Settings

UNUSED = -1e9  # the score of a beam that has not started, or of a result not yet found


class BeamSearch(Search):
    """Keeps each prompt's running beams, and its best finished ones in `results`, best first."""

    def __init__(
        self, settings: Settings, batch: int, capacity: int, vocabulary: int, device: torch.device
    ) -> None:
        super().__init__(settings, batch, capacity, vocabulary, device)
        self.scores = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.results = torch.zeros_like(self.history)
        self.result_scores = torch.zeros_like(self.scores)
        self.divisors = (self.times.double() ** settings.length_penalty).float()  # by new tokens
        self.hopes_for_length = settings.early_stopping == "never" and settings.length_penalty > 0

    def reset(self) -> None:
        super().reset()
        self.scores.fill_(UNUSED)
        self.scores[:, 0].zero_()
        self.result_scores.fill_(UNUSED)

    def advance(self, logits: Tensor) -> None:
        batch, width = self.tokens.shape
        totals = self.ruled(logits.float().log_softmax(1)) + self.scores.view(-1, 1)
        scores, index = totals.view(batch, -1).topk(self.settings.candidates)
        parents, tokens = index // self.vocabulary, index % self.vocabulary
        at_limit = self.position[:, :1] + 2 >= self.limits[1]
        ended = self.is_end[tokens] | at_limit
        self._keep_finished(*(each[:, :width] for each in (scores, parents, tokens, ended)))

        scores, kept = (scores + ended * UNUSED).topk(width)
        parents = parents.gather(1, kept)
        self.scores.copy_(scores)
        self.history.copy_(_rows(self.history, parents))
        self.ancestry.copy_(_rows(self.ancestry, parents))
        self.ancestry.scatter_(2, self.position[..., None], parents[..., None].int())
        self.append(tokens.gather(1, kept))

        new_tokens = self.limits[1:] - 1 if self.hopes_for_length else self.position[:, :1]
        worst = self.result_scores[:, -1:]
        closed = at_limit | (scores[:, :1] / self.divisors[new_tokens] <= worst)
        if self.settings.early_stopping is True:
            closed |= worst > UNUSED
        self.open.masked_fill_(closed, 0)

    def _keep_finished(
        self, scores: Tensor, parents: Tensor, tokens: Tensor, ended: Tensor
    ) -> None:
        end = self.position + 1
        scores = torch.where(ended & (self.open == 1), scores / self.divisors[end], -math.inf)
        finished = _rows(self.history, parents).scatter(2, end[..., None], tokens[..., None])
        ranked, order = torch.cat([self.result_scores, scores], 1).sort(
            descending=True, stable=True
        )
        best = order[:, : self.settings.width]
        self.result_scores.copy_(ranked[:, : self.settings.width])
        self.results.copy_(_rows(torch.cat([self.results, finished], 1), best))
        self.lengths.copy_(torch.cat([self.lengths, end + 1], 1).gather(1, best))

    def result(self) -> Tensor:
        settings = self.settings
        lengths = self.lengths[:, : settings.returned].reshape(-1, 1)
        results = self.results[:, : settings.returned].flatten(0, 1)
        # Like transformers, which takes a pad token of 0 for none here.
        filler = settings.pad_token or next(iter(settings.end_tokens), 0)
        padded = torch.where(self.times < lengths, results, filler)
        padded[:, 0].fill_(settings.start_token)
        return padded[:, : int(lengths.max())].contiguous()


def _rows(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[2]))
