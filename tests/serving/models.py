"""Models that the server can import by name."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)
        self.eval()

    def forward(self, input_ids, mask):
        logits = self.head((self.embedding(input_ids) * mask[..., None]).sum(1))
        return {"logits": logits, "label": logits.argmax(1), "sure": logits > 0}


def tokens(rows, length):
    return {"input_ids": torch.randint(50, (rows, length)), "mask": torch.rand(rows, length) > 0.3}


class Counting(nn.Module):
    """Its `forward` stays in Python."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(8, 8), 0
        self.eval()

    def forward(self, batch, least):
        self.calls += 1
        rows = self.layer(batch['a "b"\n'])
        return rows[rows[:, 0] > least], rows.sum(), float(rows.max())
