"""What a user of TorchBlade or Torch-TensorRT brings along."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt import Input
from blade_opt.capture import torchscript
from blade_opt.other_tools import ADVICE
from tests.support import Net, assert_close, check, optimize, report


def ranged(low, usual, high, *rest, **options):
    shapes = {"min_shape": (low, *rest), "opt_shape": (usual, *rest), "max_shape": (high, *rest)}
    return Input(**shapes, **options)


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script])
def test_an_input_gives_the_range(wrap, device, randn):
    module, state = wrap(nn.Linear(8, 8).eval()), torch.get_rng_state()
    fast = optimize(module, ranged(1, 4, 16, 8), device)
    assert torch.equal(state, torch.get_rng_state())
    [given] = report(fast)["inputs"]
    assert (given["min"], given["opt"], given["max"]) == ([1, 8], [[4, 8]], [16, 8])
    assert "made up" in str(blade_opt.report(fast))
    blade_opt.warmup(fast, Input((3, 8)))
    for size in (1, 7, 16):
        check(fast, module, randn(size, 8))
    check(fast, module, randn(17, 8), engines=False)


@dataclass
class Extra:
    shift: torch.Tensor


def test_inputs_nest_beside_real_tensors():
    module = Net(lambda m, pair, extra: m.table(pair[0]) + pair[1]["x"][0] + extra.shift)
    module.table = nn.Embedding(10, 8)
    ids = ranged(2, 3, 9, dtype=torch.int64, value_range=(0, 10))
    fast = optimize(module, ((ids, {"x": [torch.randn(8)]}), Extra(Input([8]))))
    check(fast, module, (torch.randint(10, (6,)), {"x": [torch.randn(8)]}), Extra(torch.randn(8)))


def test_real_samples_beside_inputs_keep_their_shapes():
    module = nn.Linear(8, 8).eval()
    fast = optimize(module, [ranged(2, 3, 4, 8), torch.randn(20, 8)])
    check(fast, module, torch.randn(20, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": [2], "dtype": torch.int64}, "needs value_range"),
        ({"shape": [2], "dtype": torch.int64, "value_range": (3, 3)}, "low below high"),
        ({"shape": [2], "dtype": "float"}, "torch.dtype"),
        ({"shape": [-1, 8]}, "list of sizes"),
        ({"shape": [2], "max_shape": [3]}, "shape, or all of"),
        ({"min_shape": [1], "max_shape": [3]}, "shape, or all of"),
        ({"min_shape": [4], "opt_shape": [2], "max_shape": [3]}, "min_shape <= opt_shape"),
        ({"shape": [2], "tensor_domain": (0, 2)}, "value_range"),
    ],
)
def test_bad_inputs(options, message):
    with pytest.raises(blade_opt.BladeError, match=message):
        Input(**options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("dynamic_tuning_shapes", "shapes="),
        ("dynamic_tuning_inputs", "sample_inputs"),
        ("enable_fp16", "precision='fp16'"),
        ("enable_int8", "precision='int8'"),
        ("customize_op_black_list", "torch_executed_ops"),
        ("preserved_attributes", "stay on the result"),
        ("enabled_precisions", "Use precision"),
        ("input_signature", "sample_inputs"),
    ],
)
def test_another_tools_option_is_answered_with_ours(theirs, ours):
    with pytest.raises(blade_opt.ConfigError, match=f"{theirs} is an option of .*{ours}"):
        blade_opt.optimize(nn.Linear(8, 8), **{theirs: True})


def test_the_manual_lists_every_such_option():
    page = (Path(__file__).parents[2] / "docs" / "moving.md").read_text(encoding="utf-8")
    assert {name for tool in ADVICE.values() for name in tool} <= set(re.findall(r"`(\w+)", page))


class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.labels, self.version = nn.Linear(8, 8), ["cat", "dog"], 3

    def forward(self, x):
        return self.linear(x).relu()

    @torch.jit.export
    def embed(self, x):
        return self.linear(x)


def reloaded(module):
    return torchscript.load(io.BytesIO(torchscript.script(module).save_to_buffer()))


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script, reloaded])
def test_methods_and_attributes_stay(wrap):
    module, x = wrap(Labelled().eval()), torch.randn(2, 8)
    fast = optimize(module, x)
    check(fast, module, x)
    assert_close(fast.embed(x), module.embed(x))
    assert (fast.labels, fast.version) == (["cat", "dog"], 3)
    assert_close(fast.linear.weight.data, module.linear.weight.data)
