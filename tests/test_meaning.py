"""Randomness, hooks, gradients, modes and snapshots."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

import blade_opt
from tests.support import Net, assert_close, check, engine_calls, left_in_torch, optimize, report


def test_random_ops_draw_as_torch_does(device, randn):
    module = Net(lambda m, x: m.b(m.a(x) + torch.randn_like(x)) + x.clone().uniform_())
    x = randn(2, 8)
    fast = optimize(module, x, device)
    torch.manual_seed(3)
    actual = [fast(x) for _ in range(4)]
    torch.manual_seed(3)
    assert_close(actual, [module(x).detach() for _ in range(4)])
    assert left_in_torch(fast)["aten::randn_like"] == "random" and engine_calls(fast) >= 8


def test_hooks_run_and_the_rest_is_in_engines():
    class Collector:
        def __init__(self):
            self.seen = []

        def hook(self, module, args, output):
            self.seen.append(output)
            return output + 1

    module, collector = Net(lambda m, x: m.b(m.a(x))), Collector()
    module.a.register_forward_hook(collector.hook)
    module.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    fast = optimize(module, [torch.randn(2, 8), torch.randn(5, 8)])
    assert all(type(each) is torch.Tensor for each in collector.seen)
    collector.seen.clear()
    check(fast, module, torch.randn(3, 8))
    assert len(collector.seen) == 2 and engine_calls(fast) == 2


def test_a_hook_that_the_first_call_adds_is_added_once():
    def body(m, x):
        if not m.hooked:
            m.hooked = bool(m.a.register_forward_hook(lambda module, args, output: output + 1))
        return m.b(m.a(x))

    module = Net(body)
    module.hooked = False
    fast = optimize(module, [torch.randn(2, 8), torch.randn(5, 8)])
    for _ in range(2):
        check(fast, module, torch.randn(3, 8))


def test_hidden_states_of_a_transformer_that_has_never_run():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    module = BertModel(BertConfig(num_hidden_layers=2, output_hidden_states=True, **sizes)).eval()
    fast = optimize(module, [torch.randint(99, (n, 5)) for n in (2, 4)])
    assert len(check(fast, module, torch.randint(99, (3, 5))).hidden_states) == 3
    assert len(report(fast)["clusters"]) == 1 and not left_in_torch(fast)


def test_weight_norm_and_a_lock_are_no_obstacle():
    with warnings.catch_warnings(action="ignore"):
        module = nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8))).eval()
    module.lock = threading.Lock()
    check(optimize(module, torch.randn(2, 8)), module, torch.randn(2, 8))


def test_gradients_come_from_torch(device, randn):
    module, x = nn.Linear(8, 8).eval(), randn(2, 8).requires_grad_()
    fast = optimize(module, x, device)
    assert not fast(x.detach()).requires_grad and engine_calls(fast) == 1
    assert_close(torch.autograd.grad(fast(x).sum(), x), torch.autograd.grad(module(x).sum(), x))
    assert report(fast)["fallback_calls"] == 1
    with torch.no_grad():
        check(fast, module, x)


def test_inference_mode_on_either_side(device, randn):
    module = Net(lambda m, x: m.a(x).relu_()).to(device)
    with torch.inference_mode():
        fast = optimize(module, [randn(2, 8), randn(4, 8)], device)
        for _ in range(3):
            check(fast, module, randn(3, 8))
    check(fast, module, randn(3, 8)).add_(1)


def test_autocast(device, randn):
    module = Net(lambda m, x: m.b(m.a(x).relu() + x).softmax(-1))
    plain = optimize(module, randn(2, 8), device)
    with torch.autocast(device, torch.float16):
        check(plain, module, randn(2, 8), engines=False)
        fast = optimize(module, randn(2, 8), device)
        check(fast, module, randn(2, 8), tolerance=1e-2)
    check(fast, module, randn(2, 8), engines=False)


def test_mode_blocks_inside_forward(device, randn):
    def body(m, x):
        with torch.autocast(x.device.type, torch.float16):
            y = m.a(x)
        with torch.enable_grad():
            return m.b(y.float())

    module = Net(body)
    fast = optimize(module, randn(2, 8), device)
    check(fast, module, randn(2, 8), tolerance=1e-2)
    assert len(report(fast)["clusters"]) == 1


def test_result_is_a_snapshot_and_nothing_else_changes():
    module, x = Net(lambda m, x: m.a(x) * m.gain + torch.rand(1) * 0), torch.randn(3, 8)
    module.gain = 2
    untouched, generator = copy.deepcopy(module), torch.get_rng_state()
    fast = optimize(module, x[:2])
    assert torch.equal(torch.get_rng_state(), generator) and torch.is_grad_enabled()
    assert module.a.weight.requires_grad
    module.a.weight.data.zero_()
    module.gain = 5
    check(fast, untouched, x[:2])
    check(fast, untouched, x, engines=False)


def test_a_closure_over_the_module_is_part_of_the_snapshot():
    module, x = Net(None), torch.randn(3, 8)
    module.body = lambda m, x: module.a(x)
    expected, fast = module(x).detach(), optimize(module, x[:2])
    module.a.weight.data.zero_()
    assert_close((fast(x[:2]), fast(x)), (expected[:2], expected))
    assert engine_calls(fast) == 1


def test_edits_to_the_result_are_refused():
    fast = optimize(nn.Linear(8, 8).eval(), torch.randn(2, 8))
    edits = [
        fast.train,
        fast.half,
        lambda: fast.load_state_dict({}),
        lambda: setattr(fast, "bias", 0),
    ]
    for edit in edits:
        with pytest.raises(blade_opt.BladeError, match="optimize it again"):
            edit()
    assert fast.eval().to("cpu") is fast


def test_optimizing_twice(device, randn):
    for module in (nn.Linear(8, 8).eval(), Net(lambda m, x: m.a(x) if x.sum() < 1e9 else x)):
        twice = optimize(optimize(module, randn(2, 8), device), randn(5, 8), device)
        check(twice, module, randn(5, 8))


def test_a_result_inside_another_module():
    inner, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    outer = nn.Sequential(optimize(inner, x), nn.Tanh()).eval()
    check(optimize(outer, x), nn.Sequential(inner, nn.Tanh()), x)


def test_a_forward_that_seeds_the_generator_stays_in_python():
    def body(m, x):
        with torch.random.fork_rng([]):
            torch.manual_seed(42)
            return m.a(x) + torch.rand(8) * x.relu()

    module = Net(body)
    fast = optimize(module, -torch.rand(2, 8))  # on which the draws do not show
    check(fast, module, torch.rand(2, 8))


def test_draws_that_nothing_reads_still_advance_the_generator(device, randn):
    def body(m, x):
        for layer in (m.a, m.b):
            torch.rand([])
            x = layer(x)
        return x

    module, x, after = Net(body), randn(2, 8), []
    fast = optimize(module, x, device)
    check(fast, module, x)
    for function in (fast, module):
        torch.manual_seed(1)
        function(x)
        after.append(torch.rand(3))
    assert torch.equal(*after) and len(report(fast)["clusters"]) == 1


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(lambda x: torch.empty_like(x))


def test_a_draw_that_nothing_reads_stays_before_a_custom_op_that_draws():
    module, x = Net(lambda m, x: (torch.rand([]), noisy(m.a(x)))[1]), torch.randn(2, 8)
    fast, results = optimize(module, x), []
    for function in (fast, module):
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(*results)
    assert engine_calls(fast) == 1
