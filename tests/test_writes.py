"""In-place ops, views and state."""

import pytest
import torch

from tests.support import Net, assert_close, check, engine_calls, engine_ops, optimize, report


def into_slice(m, x):
    y = m.a(x)
    y[:, 2:5] = m.b(x)[:, :3]
    y[0] += 1
    return y * 2


def through_view(m, x):
    y = m.a(x)
    before = y + 0
    y.view(-1)[::2].mul_(3)
    y.t()[1].zero_()
    return before, m.b(y)


def stale_view(m, x):
    y = m.a(x)
    left, right = y.chunk(2, 1)
    y.relu_()
    right.diagonal().add_(left.sum())
    return left * 2, right + 1, y.sum()


def masked(m, x):
    y = m.a(x)
    y[y < 0] = 0.5
    return y.masked_fill_(x > 1, -1)


def into_argument(m, x):
    y = m.a(x)
    x[:, 0] = y[:, 1]
    return m.b(x)


def with_out(m, x):
    y = torch.empty_like(x)
    torch.add(m.a(x), 1, out=y)
    return m.b(y)


@pytest.mark.parametrize(
    "body", [into_slice, through_view, stale_view, masked, into_argument, with_out]
)
def test_writes(body, device, randn):
    module = Net(body)
    fast = optimize(module, [randn(4, 8), randn(7, 8)], device)
    for _ in range(3):
        check(fast, module, randn(5, 8))
    assert engine_ops(fast).count("aten::linear") >= 1


def test_an_op_that_returns_several_views_joins_the_engine():
    module = Net(lambda m, x: torch.stack(torch.meshgrid(m.a(x)[:, 0], x[0], indexing="ij")))
    fast = optimize(module, [torch.randn(2, 8), torch.randn(6, 8)])
    check(fast, module, torch.randn(4, 8))
    assert len(report(fast)["clusters"]) == 1


def test_dropout_in_place_is_nothing_in_eval():
    module = Net(lambda m, x: m.b(torch.nn.functional.dropout(m.a(x), 0.5, False, inplace=True)))
    fast = optimize(module, torch.randn(2, 8), require_full_compilation=True)
    check(fast, module, torch.randn(2, 8))


def test_samples_are_not_written_to():
    x = torch.randn(4, 8)
    kept = x.clone()
    optimize(Net(into_argument), x)
    assert torch.equal(x, kept)


def test_returned_inputs_and_views_keep_their_identity(device, randn):
    def body(m, x):
        y = m.a(x)
        return x.add_(y), x[1:], y, y, y.t()

    module = Net(body)
    fast, x = optimize(module, randn(3, 8), device), randn(3, 8)
    same, view, y, again, turned = check(fast, module, x)
    assert same is x and view.data_ptr() == x[1:].data_ptr()
    assert y is again and turned.data_ptr() == y.data_ptr()


def test_outputs_are_fresh(device, randn):
    module = Net(lambda m, x: (m.a(x), x.clone(), m.a.bias, torch.ones(2, device=x.device)))
    fast, x = optimize(module, randn(2, 8), device), randn(2, 8)
    kept = [check(fast, module, x) for _ in range(4)]
    for output in kept[-1]:
        output.zero_()
    assert_close(kept[0], check(fast, module, x))
    assert x.any()


def test_output_strides_are_torchs(device, randn):
    module = Net(lambda m, x: m.a(x).transpose(0, 1))
    fast, x = optimize(module, randn(2, 3, 8), device), randn(2, 3, 8)
    assert check(fast, module, x).stride() == module(x).stride()


def test_buffer_lasts_between_calls_and_misses(device, randn):
    def body(m, x):
        m.total[:4] += m.a(x).sum(0)[:4]
        return m.b(m.total)

    module = Net(body)
    module.register_buffer("total", torch.zeros(8))
    fast = optimize(module, [randn(2, 8)] * 3, device)
    assert not module.total.any() and not fast.total.any()
    for rows in (2, 2, 3, 2):
        check(fast, module, randn(rows, 8), engines=rows == 2)


def test_child_reads_a_buffer_that_its_parent_writes():
    def body(m, x):
        if x.sum() > -1e9:
            m.a.bias.data.add_(1)
        return m.a(x)

    module = Net(body)
    fast = optimize(module, torch.randn(2, 8))
    for _ in range(2):
        check(fast, module, torch.randn(2, 8))


@pytest.mark.parametrize("sampled_transposed", [False, True])
def test_whether_contiguous_writes_depends_on_strides(sampled_transposed):
    def make(transposed):
        return torch.randn(8, 8).t() if transposed else torch.randn(8, 8)

    module = Net(lambda m, x: m.a(x.contiguous().add_(1)))
    fast = optimize(module, make(sampled_transposed))
    check(fast, module, make(sampled_transposed))
    check(fast, module, make(not sampled_transposed), engines=False)


def test_overlapping_inputs_with_a_write():
    module = Net(lambda m, x, y: m.a(x.add_(1) + y))
    fast, whole = optimize(module, (torch.randn(2, 8), torch.randn(2, 8))), torch.randn(3, 8)
    theirs = whole.clone()
    assert_close(fast(whole[:2], whole[:2]), module(theirs[:2], theirs[:2]).detach())
    assert report(fast)["fallback_calls"] == 1
    check(fast, module, torch.randn(2, 8), torch.randn(2, 8))


def test_list_argument_that_is_appended_to():
    def body(m, x, seen):
        seen.append(m.a(x))
        return m.b(seen[0])

    module = Net(body)
    fast, seen = optimize(module, (torch.randn(2, 8), [])), []
    fast(torch.randn(2, 8), seen)
    assert len(seen) == 1 and engine_calls(fast) == 2
