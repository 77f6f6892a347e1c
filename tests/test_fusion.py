"""The rewrites keep a graph's meaning, and every kernel agrees with Torch.

On the CPU the fused ops run their plain Torch forms, which tests the rewrites alone.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from blade_opt.backends.base import Backend
from blade_opt.backends.fused import Fused, FusedEngine, graph_source
from blade_opt.kernels import attention, detection, normalization, products
from blade_opt.kernels.registry import TUNABLES
from blade_opt.pipeline import candidates
from tests.support import Net, assert_close, check, engine_ops, left_in_torch, optimize, report


@pytest.fixture
def fused(device, monkeypatch):
    """Optimizes with the fused backend, and returns the result with the ops that it runs."""
    if device == "cpu":
        monkeypatch.setattr(Fused, "__init__", Backend.__init__)
        monkeypatch.setattr(Fused, "build", lambda self, job: FusedEngine(graph_source(job)))
        monkeypatch.setitem(candidates.BY_DEVICE, "cpu", ["fused"])

    def run(module, samples, **options):
        fast = optimize(module, samples, device, backend="fused", **options)
        engines = [e for s in fast._blade_session.stretches for e in s.layouts[0].engines]
        return fast, [
            str(node.target) for engine in engines for node in engine.source["graph"].nodes
        ]

    return run


@pytest.fixture
def dtype(device):
    return torch.float16 if device == "cuda" else torch.float32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)

    def forward(self, x, mask):
        heads = [f(x).view(*x.shape[:2], 2, 32).transpose(1, 2) for f in (self.q, self.k, self.v)]
        mixed = F.scaled_dot_product_attention(*heads, mask[:, None, None, :])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.second(x + self.down(F.gelu(self.up(self.first(x)))))


def test_transformer_block(fused, dtype, randn):
    def sample(batch, length):
        return randn(batch, length, 64, dtype=dtype), randn(batch, length) > -1

    module = Block().eval().to(dtype)
    fast, ops = fused(module, [sample(1, 5), sample(4, 70)])
    assert [ops.count(f"blade_opt.{op}.default") for op in ("linear", "attention", "add_norm")] == [
        4,
        1,
        2,
    ]
    assert engine_ops(fast).count("aten::linear") == 6 and "aten.gelu.default" not in ops
    for shape in [(1, 5), (3, 16), (3, 16), (3, 16), (4, 33)]:
        x, mask = sample(*shape)
        mask[0] = False
        check(fast, module, x, mask)


def test_excluded_ops_are_not_fused(fused, dtype, randn):
    module, sample = Block().eval().to(dtype), (randn(2, 8, 64, dtype=dtype), randn(2, 8) > -1)
    fast, _ = fused(module, sample, torch_executed_ops=["aten::gelu"])
    check(fast, module, *sample)
    assert left_in_torch(fast) == {"aten::gelu": "excluded_op"}
    assert len(report(fast)["clusters"]) == 2


def test_flattened_rows_and_a_written_out_gelu(fused, dtype, randn):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config

    module = Net(lambda m, x: x + m.mlp(x * 20))
    module.mlp = GPT2MLP(128, GPT2Config(n_embd=64))
    module.eval().to(dtype)
    fast, ops = fused(module, [randn(*rows, 64, dtype=dtype) for rows in ((1, 3), (4, 9))])
    assert [op for op in ops if "." in op] == ["aten.mul.Tensor", *["blade_opt.linear.default"] * 2]
    assert "aten::tanh" in engine_ops(fast)
    check(fast, module, randn(3, 5, 64, dtype=dtype))


def test_a_formula_that_only_resembles_gelu_is_left(fused, dtype, randn):
    module = Net(lambda m, x, y: 0.5 * y * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))))
    fast, ops = fused(module, tuple(randn(2, 4, 8, dtype=dtype)))
    assert "aten.tanh.default" in ops
    check(fast, module, *randn(2, 4, 8, dtype=dtype))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 32, 4, 4), nn.BatchNorm2d(32)
        self.wide, self.narrow = nn.Conv2d(32, 32, 3, 2, 1, bias=False), nn.Conv2d(32, 32, 1, 2)
        self.grouped = nn.Conv2d(32, 32, 3, groups=32)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.patches(x)
        return self.grouped((self.norm(self.wide(x)) + self.narrow(x)).relu())


def test_convolutions(fused, dtype, randn):
    module = Convolutions().eval().to(dtype)
    fast, ops = fused(module, [randn(n, 3, 32, 40, dtype=dtype) for n in (1, 6)])
    assert ops.count("blade_opt.conv.default") == 2 and "blade_opt.linear.default" in ops
    assert not {"aten.batch_norm.default", "aten.relu.default", "aten.add.Tensor"} & set(ops)
    x = randn(3, 3, 32, 40, dtype=dtype)
    check(fast, module, x)
    x[1, 0, 9, 9] = torch.nan
    check(fast, module, x)


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def last(*shape):
    return half(*shape).contiguous(memory_format=torch.channels_last)


def padded_bias():
    return F.pad(
        half(3, 1, 37, 70).masked_fill(half(3, 1, 37, 1) > 1, -torch.inf), (0, 10), value=-torch.inf
    )


CASES = {
    "linear": lambda: (
        products.linear,
        half(3, 43, 80),
        half(48, 80),
        half(48),
        half(3, 43, 48),
        "silu",
        None,
        [],
    ),
    "gelu": lambda: (
        products.linear,
        half(1, 512),
        half(272, 512) / 20,
        half(272),
        None,
        "gelu",
        None,
        [],
    ),
    "conv": lambda: (
        products.conv,
        half(2, 48, 9, 13),
        last(32, 48, 3, 2),
        None,
        half(2, 32, 5, 12),
        "",
        [2, 1],
        [1, 0],
    ),
    "pointwise": lambda: (
        products.conv,
        last(2, 64, 7, 7),
        last(32, 64, 1, 1),
        half(32),
        None,
        "relu",
        [1, 1],
        [0, 0],
    ),
    "norm": lambda: (
        normalization.add_norm,
        half(5, 100),
        half(5, 100),
        half(100),
        half(100),
        1e-5,
        True,
        0.0,
    ),
    "causal": lambda: (attention.attention, *half(3, 2, 4, 150, 32), None, True, 0.2),
    "biased": lambda: (
        attention.attention,
        half(3, 2, 37, 64),
        *half(2, 3, 2, 70, 64),
        padded_bias(),
        False,
        0.1,
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_every_implementation_agrees(case):
    op, *args = CASES[case]()
    reference, *others = TUNABLES[op].implementations
    ran = 0
    for implementation in others:
        try:
            assert_close(implementation(*args), reference(*args), 4e-3)
            ran += 1
        except NotImplementedError:
            pass
    assert ran >= min(len(others) - 1, 7)  # some are only for one activation or shape


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batched_nms_is_torchvisions(dtype):
    from torchvision.ops import batched_nms

    corners = torch.rand(40_000, 2, device="cuda") * 300
    boxes = torch.cat([corners, corners + torch.rand_like(corners) * 100 + 1], 1).to(dtype)
    given = boxes, torch.rand(40_000, device="cuda").to(dtype), torch.randint(50, (40_000,)).cuda()
    assert torch.equal(detection.batched_nms(*given, 0.5), batched_nms(*given, 0.5))
