"""Pretrained models on real data."""

import pytest
import timm
import torch
import transformers
from torch import nn

from benchmarks.real_data import SENTENCES, normalized, photos
from blade_opt.ir.program import held_by
from tests.support import check, optimize, report

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def minilm(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    module = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.float32).eval()
    return module, lambda texts: tokenizer(texts, padding=True, return_tensors="pt").to(device)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)]
)
def test_minilm_is_one_engine(minilm, dtype, device):
    module, tokenize = minilm
    samples = [tokenize(SENTENCES[9:10]), tokenize(SENTENCES[:7])]
    fast = optimize(module.to(dtype), samples, device, require_full_compilation=True)
    assert len(report(fast)["clusters"]) == 1
    for texts in (SENTENCES[7:8], SENTENCES[7:], SENTENCES[10:]):
        check(fast, module, **tokenize(texts))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_minilm_in_fp8_on_other_sentences(minilm, device):
    module, tokenize = minilm
    samples = [tokenize(SENTENCES[9:10]), tokenize(SENTENCES[:7])]
    fast = optimize(module.half(), samples, device, backend="fused", precision="fp8")
    [engine] = fast._blade_session.stretches[0].layouts[0].engines
    assert any(each.dtype.itemsize == 1 for each in held_by(engine.source["graph"]).values())
    for texts in (SENTENCES[7:8], SENTENCES[7:], SENTENCES[10:]):
        check(fast, module, **tokenize(texts), tolerance=0.1)


def test_resnet_is_one_engine():
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    fast = optimize(module, [normalized(photos(0, n, 224, 224)) for n in (1, 3)])
    assert len(report(fast)["clusters"]) == 1
    logits = check(fast, module, normalized(photos(1, 2, 224, 224)))
    assert logits.argmax(1)[0].item() in range(281, 286)  # one of ImageNet's house cats


def test_flan_t5_in_fp16_is_finite_and_close():
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    module = transformers.T5EncoderModel.from_pretrained(name).eval()

    def tokenize(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    fast = optimize(module, [tokenize(SENTENCES[9:10]), tokenize(SENTENCES[4:7])], precision="fp16")
    assert check(fast, module, **tokenize(SENTENCES[1:3]), tolerance=1e-2)[0].isfinite().all()
    assert any("range" in each["reason"] for each in report(fast)["kept_precise"])


def test_a_model_over_two_gigabytes():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(540_000, 1024), nn.Linear(1024, 8)).eval()
    module.to_empty(device="cpu")
    module[1].reset_parameters()
    module[0].weight.data.fill_(0.5)[-3:].normal_()
    fast = optimize(module, torch.tensor([0, 539_999]), require_full_compilation=True)
    check(fast, module, torch.tensor([539_998, 7]))
