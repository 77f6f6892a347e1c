"""Sizes that depend on data, lazy caches and recurrent layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.ops import boxes as box_ops

from blade_opt.capture import torchscript
from tests.support import Net, check, engine_ops, left_in_torch, optimize, report


def detect(m, x):
    scores = m.a(x)[:, 0].sigmoid() * (x[:, 0] > 0)
    found = x[scores > 0.1]
    boxes = torch.cat([found[:, :2], found[:, :2] + found[:, 2:4].abs()], 1)
    kept = box_ops.batched_nms(boxes, found[:, 4], (found[:, 5] > 0).long(), 0.5)[:20]
    return m.b(found[kept]).relu()


def test_threshold_and_nms_split_only_where_they_must(device, randn):
    module = Net(detect)
    fast = optimize(module, [randn(60, 8) for _ in range(3)], device)
    assert left_in_torch(fast) == {
        "aten::index": "data_dependent",
        "blade_opt::batched_nms": "data_dependent",
    }
    assert len(report(fast)["clusters"]) == 3
    check(fast, module, randn(60, 8))
    assert len(check(fast, module, -randn(60, 8).abs())) == 0


def filtered_twice(also=lambda kept, scores: None):
    def body(m, x):
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs()], 1)
        rows = boxes, m.a(x)[:, 0], (x[:, 5] > 0).long()
        chosen = torch.where(rows[1] > -0.5)[0]
        boxes, scores, kinds = (each[chosen] for each in rows)
        large = box_ops.remove_small_boxes(boxes, 0.2)
        boxes, scores, kinds = boxes[large], scores[large], kinds[large]
        kept = box_ops.batched_nms(boxes, scores, kinds, 0.3)
        return boxes[kept[:12]], also(kept, scores)

    return Net(body)


def test_filters_before_nms_need_no_count(device, randn):
    module = filtered_twice()
    fast = optimize(module, [randn(60, 8) for _ in range(3)], device)
    assert set(left_in_torch(fast)) == {"blade_opt::batched_nms"}
    assert len(report(fast)["clusters"]) == 2
    few = randn(60, 8)
    few[5:, 2] = 0
    for x, most in ((randn(60, 8), 12), (few, 5), (few * 0, 0)):
        assert len(check(fast, module, x)[0]) <= most


@pytest.mark.parametrize(
    "also",
    [
        lambda kept, scores: kept,
        lambda kept, scores: scores.sum(),
        lambda kept, scores: scores.new_zeros(kept.shape[0]),
        lambda kept, scores: 1 if scores.shape[0] > 10 else 2,
        lambda kept, scores: 1 if kept.shape[0] > 13 else 2,
    ],
)
def test_other_uses_of_what_is_filtered_still_see_it(also, device, randn):
    module = filtered_twice(also)
    fast = optimize(module, [randn(60, 8) for _ in range(3)], device)
    few = randn(60, 8)
    few[5:, 2] = 0
    check(fast, module, randn(60, 8))
    check(fast, module, few, engines=None)


def test_a_branch_on_the_number_of_results(device, randn):
    def body(m, x):
        found = m.a(x)[x[:, 0] > 0]
        return m.b(found).mean(0) if found.shape[0] > 0 else x[0]

    module = Net(body)
    fast = optimize(module, [randn(30, 8) for _ in range(2)], device)
    assert engine_ops(fast).count("aten::linear") == 2
    check(fast, module, randn(30, 8))
    check(fast, module, -randn(30, 8).abs(), engines=None)


def cached(fill):
    def body(m, x):
        if m.cache is None:
            m.cache = fill(x)
        return m.a(x) * m.cache

    module = Net(body)
    module.cache = None
    return module


def test_a_cache_filled_on_the_first_call_is_captured():
    module = cached(lambda x: torch.arange(8.0))
    fast = optimize(module, torch.randn(2, 8))
    assert not left_in_torch(fast) and fast.cache is None
    check(fast, module, torch.randn(2, 8))


@pytest.mark.parametrize("fill", [lambda x: x.mean(), lambda x: x.mean().item(), len])
def test_a_cache_that_depends_on_the_first_call_is_not_frozen(fill):
    module = cached(fill)
    fast = optimize(module, torch.randn(2, 8))
    for rows in (3, 2, 2):
        check(fast, module, torch.randn(rows, 8), engines=None)
    module = cached(fill)
    check(optimize(module, torch.randn(2, 8)), module, torch.randn(2, 8))


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_at_any_batch_and_length(layer, script, device, randn):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = layer(8, 6, 2, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.rnn(x)

    module = Tagger().eval()
    module = torchscript.script(module) if script else module
    fast = optimize(module, [randn(1, 2, 8), randn(5, 9, 8)], device)
    assert not left_in_torch(fast)
    for shape in [(1, 7), (3, 4)]:
        check(fast, module, randn(*shape, 8), tolerance=5e-3 if device == "cuda" else None)


@pytest.mark.parametrize(("layer", "scripts"), [(nn.LSTM, True), (nn.GRU, True), (nn.LSTM, False)])
def test_packed_sequences(layer, scripts):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = layer(8, 6, 2, bidirectional=True)

        def forward(self, x, lengths):
            out, last = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            return pad_packed_sequence(out, True)[0], last

    def call(*lengths):
        return torch.randn(len(lengths), max(lengths), 8), torch.tensor(lengths)

    module = tagger = Tagger().eval()
    if not scripts:
        module = Net(lambda m, *args: Tagger.forward(m, *args))
        module.rnn = tagger.rnn
    fast = optimize(module, [call(2), call(9, 3, 7, 9, 1)])
    assert f"aten::{layer.__name__.lower()}" in engine_ops(fast)
    for lengths in [(7,), (1, 4, 2), (8, 8, 8, 8)]:
        check(fast, module, *call(*lengths))
