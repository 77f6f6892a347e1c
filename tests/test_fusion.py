"""The rewrites keep a graph's meaning.

On the CPU the fused ops run their plain Torch forms, which tests the rewrites alone.
"""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from blade_opt.backends.base import Backend
from blade_opt.backends.fused import Fused, FusedEngine, graph_source
from blade_opt.ir.program import interpret
from blade_opt.passes.fusion.for_compiler import for_compiler
from blade_opt.pipeline import candidates
from tests.support import Net, assert_close, check, engine_ops, left_in_torch, optimize, report


@pytest.fixture
def fused(device, monkeypatch):
    """Optimizes with the fused backend, and returns the result with the ops that it runs."""
    if device == "cpu":
        monkeypatch.setattr(Fused, "__init__", Backend.__init__)
        monkeypatch.setattr(Fused, "start", Backend.start)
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
    counts = Counter(op.split(".")[1] for op in ops if op.startswith("blade_opt."))
    assert counts == {"linear": 2, "attention": 1, "linear_norm": 2}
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


def own_ops(ops):
    return [op.split(".")[1] for op in ops if op.startswith(("blade_opt.", "aten."))]


def test_an_rms_norm_and_a_gated_layer(fused, dtype, randn):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

    module = Net(lambda m, x: m.last(x + m.mlp(m.first(x) * 4)))
    module.first, module.last = LlamaRMSNorm(64), nn.RMSNorm(64, 1e-6)
    module.mlp = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=72))
    nn.init.normal_(module.first.weight)
    module.eval().to(dtype)
    fast, ops = fused(module, [randn(*rows, 64, dtype=dtype) for rows in ((1, 3), (4, 90))])
    assert own_ops(ops) == ["add_norm", "mul", "linear", "linear_norm"]
    assert Counter(engine_ops(fast)).items() >= {("aten::linear", 3), ("aten::rsqrt", 1)}
    check(fast, module, randn(3, 5, 64, dtype=dtype) * 300 + 100)


def test_a_norm_whose_squares_overflow_is_left(fused, randn):
    module = Net(lambda m, x: m.a.bias * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6))).half()
    fast, ops = fused(module, randn(4, 8).half())
    assert "rsqrt" in own_ops(ops)
    check(fast, module, randn(4, 8).half() * 1000)


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}])
def test_a_layer_norm_with_fewer_weights(fused, dtype, randn, options):
    module = nn.LayerNorm(24, **options).eval().to(dtype)
    fast, ops = fused(module, randn(4, 24, dtype=dtype))
    assert own_ops(ops) == ["add_norm"]
    check(fast, module, randn(4, 24, dtype=dtype) + 3)


@pytest.mark.parametrize("never", [torch.finfo(torch.float16).min, -torch.inf])
def test_written_out_attention(fused, randn, never):
    def body(m, q, k, v, mask):
        scores = q @ k.transpose(2, 3) / 4 + mask
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    def sample(batch, length):
        mask = (randn(batch, 1, length, length) > 1).half().masked_fill_(randn(length) > 1, 1)
        return *randn(3, batch, 2, length, 16).half(), mask.masked_fill_(mask > 0, never)

    module = Net(body).half()
    fast, ops = fused(module, [sample(1, 20), sample(4, 70)])
    assert "written_attention" in own_ops(ops) and "softmax" not in own_ops(ops)
    given = sample(3, 33)
    given[3][1, 0, 5] = never
    check(fast, module, *given)


def test_attention_with_a_position_bias_and_a_mask(fused, randn):
    module = Net(lambda m, x, bias, mask: (x @ x.transpose(2, 3) / 4 + bias + mask).softmax(-1) @ x)

    def sample(batch, length):
        mask = (randn(batch, 1, 1, length) > 0.5).half() * torch.finfo(torch.float16).min
        return randn(batch, 2, length, 16).half(), randn(1, 2, length, length).half() * 9, mask

    fast, ops = fused(module.half(), [sample(2, 20), sample(4, 70)])
    assert "written_attention" in own_ops(ops) and "add" not in own_ops(ops)
    given = sample(3, 33)
    given[2][1] = torch.finfo(torch.float16).min
    check(fast, module, *given)


@pytest.mark.parametrize(("size", "folds"), [(1.0, True), (40.0, True), (1e-6, False)])
def test_a_scale_for_each_column_is_folded_unless_that_loses_digits(fused, randn, size, folds):
    module = Net(lambda m, x: m.gain * m.a(x))
    module.gain = nn.Parameter(torch.tensor([1.0, -0.5, size, -size] * 2))
    fast, ops = fused(module.half(), randn(4, 8).half() * 1000)
    assert own_ops(ops) == ["linear"] + ["mul"] * (not folds)
    check(fast, module, randn(4, 8).half() * 1000)


def test_a_bias_is_laid_out_once_and_not_expanded(fused, dtype, randn):
    def body(m, x, table):
        bias = table.permute(2, 0, 1)[None].expand(3, -1, -1, -1).contiguous()
        return F.scaled_dot_product_attention(
            F.scaled_dot_product_attention(x, x, x, bias), x, x, bias
        )

    module, sample = (
        Net(body).to(dtype),
        (randn(3, 2, 16, 16, dtype=dtype), randn(16, 16, 2, dtype=dtype)),
    )
    fast, ops = fused(module, sample)
    assert own_ops(ops).count("contiguous") == 1 and "expand" not in own_ops(ops)
    check(fast, module, *sample)


def test_two_attentions_that_share_a_mask_and_end_in_the_other_order(fused, randn):
    def body(m, x, y, mask):
        first, second = ((a @ b.transpose(2, 3) + mask).softmax(-1) for a, b in ((x, y), (y, x)))
        return second @ x + first @ y

    def sample():
        return *randn(2, 2, 2, 8, 16).half() / 2, randn(2, 1, 1, 8).half()

    module = Net(body).half()
    fast, ops = fused(module, sample())
    assert own_ops(ops).count("written_attention") == 2
    check(fast, module, *sample())


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.silu(F.linear(x, m.a.weight, m.a.bias[:1])) * m.b(x),
        lambda m, x: m.a.bias * (x.int() * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()),
        lambda m, x: (
            F.conv2d(x[x[:, 0] < 99][None], m.a.weight[:, None, None]) * m.a.bias[:, None, None]
        ),
        lambda m, x: F.conv1d(x[None] * 1j, m.a.weight[..., None] * 1j, m.a.bias * 1j).abs(),
    ],
)
def test_look_alikes_keep_their_meaning(fused, randn, body):
    module = Net(body)
    fast, ops = fused(module, randn(8, 8).round())
    assert not {"add_norm", "conv"} & set(own_ops(ops))
    check(fast, module, randn(8, 8) * 3, tolerance=5e-3)


def test_queries_scaled_first_do_not_overflow(fused, randn):
    module = Net(lambda m, x: ((x / 64) @ x.transpose(2, 3)).softmax(-1) @ x).half()
    fast, ops = fused(module, randn(2, 2, 8, 16).half())
    assert "written_attention" in own_ops(ops) and "div" not in own_ops(ops)
    assert check(fast, module, randn(2, 2, 8, 16).half() * 100).isfinite().all()


def test_scaled_and_copied_heads(fused, dtype, randn):
    def body(m, x):
        parts = m.a(x) * 0.25, m.b(x)
        q, k = (each.view(2, 5, 2, 16).transpose(1, 2).contiguous() for each in parts)
        return F.scaled_dot_product_attention(q, k, k, scale=1.0)

    module = Net(body, 32).to(dtype)
    fast, ops = fused(module, randn(2, 5, 32, dtype=dtype))
    assert set(own_ops(ops)) == {"linear", "slice", "reshape", "transpose", "attention"}
    assert own_ops(ops).count("linear") == 1
    check(fast, module, randn(2, 5, 32, dtype=dtype) * 3)


@pytest.mark.parametrize("dims", [(2, 2), (), (1, 1), (2, 1)])
def test_heads_that_share_their_keys(fused, dtype, randn, dims):
    def repeated(x, dim):
        wide = x.unsqueeze(dim).expand(-1, *((2, 3) if dim == 2 else (3, 2)), -1, -1)
        return wide.reshape(x.shape[0], 6, x.shape[2], 16)

    def body(m, x):
        q, *rest = x.split([6, 2, 2], 1)
        rest = map(repeated, rest, dims) if dims else rest
        return F.scaled_dot_product_attention(q, *rest, is_causal=True, enable_gqa=not dims)

    module = Net(body).to(dtype)
    fast, ops = fused(module, [randn(n, 10, 17 * n, 16, dtype=dtype) for n in (2, 4)])
    assert "attention" in own_ops(ops) and ("expand" in own_ops(ops)) == (1 in dims)
    check(fast, module, randn(3, 10, 41, 16, dtype=dtype))


def test_one_head_of_queries_for_repeated_keys(fused, dtype, randn):
    def body(m, x):
        keys = x[:, :, None].expand(-1, -1, 4, -1, -1).reshape(2, 4, 5, 16)
        return F.scaled_dot_product_attention(x, keys, keys).reshape(2, 320)

    module = Net(body).to(dtype)
    fast, _ = fused(module, randn(2, 1, 5, 16, dtype=dtype))
    check(fast, module, randn(2, 1, 5, 16, dtype=dtype))


def test_a_fully_masked_row_with_shared_heads(fused, dtype, randn):
    def body(m, x, mask):
        return F.scaled_dot_product_attention(*x.split([4, 2, 2], 1), mask, enable_gqa=True)

    module, x = Net(body).to(dtype), randn(2, 8, 32, 64, dtype=dtype)
    fast, ops = fused(module, (x, randn(2, 1, 32, 32) > -1))
    assert "attention" in own_ops(ops)
    check(fast, module, x, (randn(2, 1, 32, 1) > 0).repeat(1, 1, 1, 32))


def test_convolutions_of_a_sequence(fused, dtype, randn):
    module = nn.Sequential(nn.Conv1d(1, 32, 10, 5), nn.BatchNorm1d(32), nn.GELU())
    module.extend([nn.Conv1d(32, 32, 8, 1, 4, groups=2), nn.Conv1d(32, 8, 3, dilation=2)])
    module[1].running_mean.normal_()
    module.eval().to(dtype)
    fast, ops = fused(module, [randn(n, 1, 100 * n, dtype=dtype) for n in (2, 5)])
    work = [op for op in own_ops(ops) if "squeeze" not in op]
    assert work == ["pad_channels", "conv", "conv", "conv"]
    assert engine_ops(fast).count("aten::conv1d") == 3
    check(fast, module, randn(3, 1, 333, dtype=dtype))


@pytest.mark.parametrize("shift", [0, 2])
def test_attention_in_shifted_windows(fused, randn, shift):
    from torchvision.models.swin_transformer import ShiftedWindowAttention

    module = ShiftedWindowAttention(32, [4, 4], [shift, shift], 2).eval().half()
    nn.init.normal_(module.relative_position_bias_table)
    fast, ops = fused(module, [randn(n, 8, 12, 32).half() for n in (2, 5)])
    assert "written_attention" in own_ops(ops) and "constant_pad_nd" not in own_ops(ops)
    check(fast, module, randn(3, 8, 12, 32).half())


def test_attention_whose_weights_are_returned_is_left(fused, randn):
    module = Net(lambda m, x: ((weights := (x @ x.mT).softmax(-1)) @ x, weights)).half()
    fast, ops = fused(module, randn(2, 2, 8, 16).half())
    assert "softmax" in own_ops(ops)
    check(fast, module, randn(2, 2, 8, 16).half())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shortcut_first", [False, True])
def test_a_projected_shortcut(fused, randn, stride, shortcut_first):
    def body(m, x):
        if shortcut_first:
            return F.hardswish(m.shortcut(x) + m.main(x))
        return F.relu6(m.main(x) + m.shortcut(x))

    module = Net(body)
    module.main = nn.Sequential(nn.Conv2d(16, 8, 3, stride, 1), nn.ReLU6(), nn.Conv2d(8, 24, 1))
    module.shortcut = nn.Conv2d(16, 24, 1, stride, bias=shortcut_first)
    fast, ops = fused(module.half(), [randn(n, 16, 9, 12).half() for n in (1, 4)])
    assert own_ops(ops) == ["conv", "conv_sum"]
    check(fast, module, randn(3, 16, 9, 12).half() * 10)


def test_a_compiler_gets_the_endings_that_it_can_join_to_what_follows(randn, dtype, fused):
    module = Net(lambda m, x: m.a(F.gelu(x + m.conv(x), approximate="tanh").sin()).relu())
    module.conv = nn.Conv2d(8, 8, 1)
    x = randn(2, 8, 3, 8, dtype=dtype)
    fast, ops = fused(module.to(dtype), x)
    [engine] = fast._blade_session.stretches[0].layouts[0].engines
    opened = for_compiler(engine.source["graph"])
    assert own_ops(ops) == ["conv", "sin", "linear"]
    steps = own_ops(str(node.target) for node in opened.nodes)
    assert steps == [
        "reshape",
        "contiguous",
        "conv",
        "add",
        "add",
        "gelu",
        "sin",
        "contiguous",
        "linear",
        "contiguous",
    ]
    assert_close(interpret(opened, [x])[0], module(x))


def test_a_compiler_gets_the_norms_that_adjoin_its_own_ops(randn, dtype, fused):
    def body(m, x):
        x = x.sin() + x
        x = x + m.a(m.norm(x)) + m.rms(m.b(x).view(3, 2, 4)).view(3, 8).cos()
        return m.a(m.norm(m.b(x).relu())) * x

    module, x = Net(body), randn(3, 8, dtype=dtype)
    module.norm, module.rms = nn.LayerNorm(8), nn.RMSNorm(4, 1e-5)
    fast, ops = fused(module.to(dtype), x)
    [engine] = fast._blade_session.stretches[0].layouts[0].engines
    opened = for_compiler(engine.source["graph"])
    steps = own_ops(str(node.target) for node in opened.nodes)
    assert own_ops(ops).count("add_norm") == 3
    assert [step for step in steps if "norm" in step] == ["layer_norm", "rms_norm", "add_norm"]
    assert_close(interpret(opened, [x])[0], module(x))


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
    assert ops.count("blade_opt.conv.default") == 3 and "blade_opt.linear.default" in ops
    assert not {"aten.batch_norm.default", "aten.relu.default", "aten.add.Tensor"} & set(ops)
    x = randn(3, 3, 32, 40, dtype=dtype)
    check(fast, module, x)
    x[1, 0, 9, 9] = torch.nan
    check(fast, module, x)


def test_a_norm_that_would_amplify_the_rounding_of_folded_weights_is_not_folded(fused, randn):
    conv, norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
    conv.weight.data = torch.eye(8)[..., None, None]
    norm.running_mean.fill_(1000)
    norm.running_var.uniform_(0.5, 2)
    module = nn.Sequential(conv, norm).eval().half()
    fast, ops = fused(module, randn(2, 8, 5, 5).half() + 1000)
    assert own_ops(ops) == ["conv"] and engine_ops(fast) == ["aten::conv2d", "aten::batch_norm"]
    check(fast, module, randn(2, 8, 5, 5).half() + 1000)


def test_an_activation_after_views_ends_the_convolution(fused, dtype, randn):
    module = Net(lambda m, x: m.a(F.gelu(m.conv(x).flatten(2).transpose(1, 2), approximate="tanh")))
    module.conv = nn.Conv2d(8, 8, 3, groups=8)
    fast, ops = fused(module.to(dtype), [randn(n, 8, 7, 5, dtype=dtype) for n in (1, 4)])
    assert own_ops(ops) == [
        "conv",
        "flatten",
        "transpose",
        "linear",
    ] and "aten::gelu" in engine_ops(fast)
    check(fast, module, randn(3, 8, 7, 5, dtype=dtype))


@pytest.mark.parametrize("corners", [False, True])
def test_resized_images_are_joined_in_place(fused, dtype, randn, corners):
    def resized(x, **size):
        return F.interpolate(x, **size, mode="bilinear", align_corners=corners)

    def body(m, x):
        x = m.conv(x)
        large = resized(x, scale_factor=(2, 3))
        joined = torch.cat([resized(x, size=x.shape[2:]), x, resized(large, size=x.shape[2:])], 1)
        return joined, resized(x, size=(1, 4)), resized(x, scale_factor=1.7)

    module = Net(body)
    module.conv = nn.Conv2d(8, 72, 1)
    fast, ops = fused(module.to(dtype), [randn(n, 8, 7 * n, 5, dtype=dtype) for n in (2, 5)])
    assert own_ops(ops).count("resize") == 3 and "cat" not in own_ops(ops)
    x = randn(3, 8, 19, 5, dtype=dtype)
    check(fast, module, x)


def test_dilated_convolutions(fused, dtype, randn):
    module = nn.Sequential(nn.Conv2d(8, 16, 3, 1, (4, 2), (4, 2)), nn.BatchNorm2d(16), nn.ReLU())
    module.extend([nn.Conv2d(16, 16, 3, 2, 1, 2, groups=16), nn.Conv2d(16, 8, 1), nn.Tanh()])
    module.extend([nn.Conv2d(8, 8, 2, 2, dilation=2)]).eval().to(dtype)
    fast, ops = fused(module, [randn(n, 8, 18, 22, dtype=dtype) for n in (1, 4)])
    assert own_ops(ops) == ["conv", "conv", "conv", "tanh", "conv"]
    check(fast, module, randn(3, 8, 18, 22, dtype=dtype))


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_a_stem_and_its_pool(fused, dtype, randn, channels):
    module = nn.Sequential(nn.Conv2d(channels, 24, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    module.append(nn.Conv2d(24, 48, 3, groups=3)).eval().to(dtype)
    sizes = [(1, channels, 30, 20), (3, channels, 64, 50)]
    fast, ops = fused(module, [randn(*size, dtype=dtype) for size in sizes])
    assert own_ops(ops) == ["pad_channels", "conv", "max_pool", "conv"]
    x = randn(2, channels, 41, 33, dtype=dtype)
    check(fast, module, x)
    x[1, 0, 9, 16] = torch.nan
    check(fast, module, x)


@pytest.mark.parametrize("reused", [False, True])
def test_group_norms_between_convolutions(fused, dtype, randn, reused):
    def body(m, x):
        inner = m.first(F.silu(m.norm(x)))
        timed = inner + m.a(x[:, :, 0, 0])[:, :, None, None]
        return m.norm(x + m.second(F.silu(m.norm(timed)))), inner if reused else None

    module = Net(body, 24)
    module.first, module.second = nn.Conv2d(24, 24, 3, 1, 1), nn.Conv2d(24, 24, 1)
    module.norm = nn.GroupNorm(4, 24)
    for each in (*module.norm.parameters(), module.first.bias):
        nn.init.normal_(each)
    fast, ops = fused(module.to(dtype), [randn(n, 24, 9 * n, 7, dtype=dtype) for n in (1, 4)])
    assert ops.count("blade_opt.group_norm.default") == 3 and "silu" not in own_ops(ops)
    check(fast, module, randn(3, 24, 20, 7, dtype=dtype) + 5)


def test_a_classifier_head(fused, dtype, randn):
    layers = nn.Conv2d(16, 24, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)
    module = nn.Sequential(*layers).eval().to(dtype)
    fast, ops = fused(module, [randn(n, 16, 7, 5, dtype=dtype) for n in (1, 40)])
    assert "blade_opt.global_mean.default" in ops
    check(fast, module, randn(9, 16, 7, 5, dtype=dtype))


def test_a_mask_made_like_the_input_is_computed_once(fused, dtype, randn):
    def body(m, x):
        mask = x.new_zeros(4, 8)
        mask[1:3] = 2
        return m.a(x) + mask, x.new_ones(2)

    module = Net(body).to(dtype)
    fast, _ = fused(module, [randn(n, 4, 8, dtype=dtype) for n in (1, 3)])
    assert engine_ops(fast) == ["aten::linear", "aten::add"]
    for _ in range(2):
        check(fast, module, randn(2, 4, 8, dtype=dtype))[1].add_(1)
