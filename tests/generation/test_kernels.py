"""The Triton kernels against their Torch twins. Without a GPU, Triton's interpreter runs them."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from blade_opt.generation import attention
from blade_opt.generation.beams import BeamSearch
from blade_opt.generation.norm import ClampingNorm
from blade_opt.generation.search import Search
from blade_opt.generation.settings import resolve
from blade_opt.kernels import products

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAN_RUN = DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
runs_kernels = pytest.mark.skipif(not CAN_RUN, reason="run by test_in_the_interpreter")


@pytest.mark.skipif(CAN_RUN, reason="the kernels run in this process")
def test_in_the_interpreter():
    """Triton reads the variable on import, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "passed, 1 skipped" in done.stdout


@pytest.fixture(autouse=True)
def _masks_stay_bool(monkeypatch):
    """Triton 3.9's interpreter broadcasts a scalar comparison as ints, then refuses that mask."""
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def with_bool_mask(builder, pointers, mask, *rest):
        return load(builder, pointers, replace(mask, data=mask.data.astype(bool)), *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", with_bool_mask)


@pytest.fixture(params=[pytest.param(True, marks=runs_kernels), False], ids=["triton", "torch"])
def either_form(request, monkeypatch):
    for module in ("attention", "norm"):
        monkeypatch.setattr(f"blade_opt.generation.{module}.has_triton", lambda _: request.param)


@pytest.mark.parametrize(("position", "biased"), [(0, True), (5, False), (35, True)])
def test_attention(position, biased, monkeypatch, either_form):
    monkeypatch.setattr("blade_opt.generation.kernels.attention._BLOCKS", {True: (256, 256)})
    torch.manual_seed(0)
    with torch.device(DEVICE):
        query, key, value = torch.randn(2, 3, 3, 2, 12).unbind(2)
        cache, positions = torch.randn(40, 4, 2, 3, 2, 12), torch.full((2, 3), position)
        ancestry = torch.randint(3, (2, 3, 40), dtype=torch.int32)
        table = torch.randn(9, 2) if biased else None
        keys, values = torch.randn(2, 2, 2, position + 3, 12)
        mask = torch.arange(position + 3) >= torch.tensor([[0], [position]])
    bias = attention.cache_bias(positions, ancestry, table)
    expected = attention.attend_cache(query, key, value, cache, 1, bias, 0.5)
    cache[position:] = torch.nan
    actual = attention.attend_cache_op(query, key, value, cache, 1, positions, ancestry, table, 0.5)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    expected = attention.attend(query, keys, values, attention.blocked(mask)[:, None, None], 0.5)
    actual = attention.attend_prompt_op(query, keys, values, mask, 0.5)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_norm(dtype, either_form):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(s, device=DEVICE, dtype=dtype) for s in ((3, 1, 12), (12,)))
    hidden[0, 0, 0] = 65000
    clamped = hidden.clamp(max=64504) if dtype == torch.float16 else hidden.clone()
    expected = torch.rms_norm(clamped.float(), (12,), weight.float(), 1e-6).to(dtype)
    norm = ClampingNorm(SimpleNamespace(weight=weight, variance_epsilon=1e-6))
    hidden, normed = norm.both(hidden)
    torch.testing.assert_close(normed, expected, atol=2e-3, rtol=2e-3)
    assert torch.equal(hidden, clamped)


@runs_kernels
@pytest.mark.parametrize("tile", products.THIN_TILES, ids=str)
def test_thin_product(tile):
    torch.manual_seed(0)
    rows = tile[0] + 1
    source, weight, bias, residual = (
        torch.randn(shape, device=DEVICE).half() / 4
        for shape in ((rows, 1, 768), (32, 768), (32,), (rows, 1, 32))
    )
    rest = (bias, residual, "gelu") if tile[1] <= 8 else (None, None, "")
    actual = products._thin_linear(tile, source, weight, *rest, None, [])
    expected = products.linear(source, weight, *rest, None, [])
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@runs_kernels
@pytest.mark.parametrize(
    "options",
    [
        {"min_length": 4, "forced_bos_token_id": 3, "forced_eos_token_id": 2},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "eos_token_id": None},
        {"num_beams": 2, "early_stopping": True, "eos_token_id": [1, 2], "min_length": 3},
        {"num_beams": 2, "early_stopping": "never", "length_penalty": 2.0},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_search(options, monkeypatch):
    from blade_opt.generation.kernels import search as kernels
    from blade_opt.generation.kernels import shortlist

    monkeypatch.setattr(shortlist, "_CHUNK", 8)  # so that small inputs span several blocks
    monkeypatch.setattr(shortlist, "_TIMES", 2)
    monkeypatch.setattr(kernels, "_TIMES", 4)
    torch.manual_seed(0)
    vocabulary, length, beams = 11, 9, options.get("num_beams", 1)
    usual = {"decoder_start_token_id": 0, "eos_token_id": 1, "num_return_sequences": beams}
    settings = resolve({**usual, "max_length": length, **options}, vocabulary, None)
    kinds = (BeamSearch, kernels.BeamKernels) if beams > 1 else (Search, kernels.GreedyKernels)
    plain, fused = (kind(settings, 2, length, vocabulary, torch.device(DEVICE)) for kind in kinds)
    for search in (plain, fused):
        search.load(settings)
        search.reset()
    for done in range(1, length):
        logits = torch.randn(2 * beams, vocabulary, device=DEVICE)
        logits[:, :3] += 1
        plain.advance(logits)
        fused.advance(logits)
        assert fused.open.tolist() == plain.open.tolist()
        if done < length - 1:  # after the last step all beams have ended, in no order
            assert fused.tokens.tolist() == plain.tokens.tolist()
            assert fused.ancestry[..., :done].tolist() == plain.ancestry[..., :done].tolist()
    assert fused.result().tolist() == plain.result().tolist()
