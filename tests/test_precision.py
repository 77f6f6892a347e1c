"""`precision` lowers what it can, and keeps the rest as it was."""

import pytest
import torch
from torch import nn

from tests.support import Net, check, optimize, report


def mlp(width=64):
    layers = [
        nn.Linear(width, 2 * width),
        nn.GELU(),
        nn.Linear(2 * width, width),
        nn.LayerNorm(width),
    ]
    return nn.Sequential(*layers).eval()


def lowered(fast):
    return [note for note in report(fast)["notes"] if note.startswith("precision=")]


def test_fp16_keeps_the_dtypes_at_the_edges(device, randn):
    module = mlp()
    fast = optimize(module, [randn(2, 64), randn(9, 64)], device, precision="fp16")
    x = randn(5, 64)
    assert not torch.allclose(check(fast, module, x, tolerance=1e-2), module(x), atol=1e-5)
    assert lowered(fast) == ["precision=fp16: 2 products lowered, 0 ops kept."]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "fused", "inductor"])
def test_bf16(backend):
    module, x = mlp(), torch.randn(4, 64, device="cuda")
    fast = optimize(module, x, "cuda", precision="bf16", backend=backend)
    check(fast, module, x, tolerance=5e-2)
    assert lowered(fast) == ["precision=bf16: 2 products lowered, 0 ops kept."]


def test_overflow_stays_in_fp32_with_headroom(device, randn):
    def body(m, x):
        large = m.b(m.a(x) * 1e4)
        return large * torch.rsqrt(large.pow(2).mean(-1, keepdim=True))

    module = Net(body, width=64)
    fast = optimize(module, randn(16, 64), device, precision="fp16")
    check(fast, module, randn(16, 64) * 3, tolerance=1e-2)
    [kept] = report(fast)["kept_precise"]
    assert kept["module"] == "b" and "range" in kept["reason"]


def test_a_product_that_loses_accuracy_stays_in_fp32(device, randn):
    module = Net(lambda m, x: m.b(x) + (m.a(x + 3000) - m.a.weight.sum(1) * 3000), width=64)
    fast = optimize(module, randn(16, 64), device, precision="fp16")
    check(fast, module, randn(16, 64), tolerance=1e-2)
    assert [each["module"] for each in report(fast)["kept_precise"]] == ["a"]


def test_less_is_lowered_if_the_engine_misses_the_tolerance(monkeypatch):
    monkeypatch.setattr("blade_opt.pipeline.forms._SHARES", (1000, 0.8, 0))  # the first overshoots
    module, x = Net(lambda m, x: m.b(x) + m.a(x) / 1000, width=64), torch.randn(32, 64)
    fast = optimize(module, x, precision="int8", tolerance=1e-3)
    check(fast, module, x, tolerance=1e-3)
    assert [each["module"] for each in report(fast)["kept_precise"]] == ["b"]
    assert any("was dropped" in note for note in report(fast)["notes"])


def test_int8_within_the_tolerance_given():
    module, samples = mlp(), [torch.randn(n, 64) for n in (64, 200)]
    fast = optimize(module, samples, precision="int8")
    check(fast, module, torch.randn(100, 64), tolerance=1e-1)
    assert lowered(fast) == ["precision=int8: 2 products lowered, 0 ops kept."]
    strict = optimize(module, samples, precision="int8", tolerance=1e-4)
    check(strict, module, torch.randn(100, 64))
    assert len(report(strict)["kept_precise"]) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "inductor"])
def test_fp8(backend):
    module, x = nn.Sequential(mlp(256), mlp(256)), torch.randn(2, 64, 256, device="cuda")
    fast = optimize(module, x[0], "cuda", precision="fp8", backend=backend, tolerance=0.2)
    check(fast, module, x[1], tolerance=0.2)
    assert "precision=fp8: 4 products lowered, 0 ops kept." in lowered(fast)


def test_a_precision_that_the_backend_lacks_is_reported():
    module, x = mlp(), torch.randn(4, 64)
    fast = optimize(module, x, precision="fp8")
    check(fast, module, x)
    assert report(fast)["notes"] == ["onnxruntime has no fast fp8 on cpu."]
