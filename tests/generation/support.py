"""Tiny models whose outputs vary, and a check of tokens and engines together."""

import torch
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
)

from tests.support import report

VOCABULARY = 24
POSITIONS = 40
FAMILIES = ["t5", "flan", "bart"]


def tiny(family, layers=2):
    """Large random weights and few tokens, so that rows differ and end at different times."""
    torch.manual_seed(1)
    if family == "bart":
        sizes = {"layers": layers, "attention_heads": 2, "ffn_dim": 32}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = BartConfig(
            vocab_size=VOCABULARY, d_model=16, max_position_embeddings=POSITIONS, **both
        )
        model = BartForConditionalGeneration(config)
        model.generation_config.forced_bos_token_id = 0
    else:
        config = T5Config(
            vocab_size=VOCABULARY,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=layers,
            num_heads=3,
            relative_attention_num_buckets=8,
            relative_attention_max_distance=12,
            feed_forward_proj="gated-gelu" if family == "flan" else "relu",
            decoder_start_token_id=0,
        )
        model = T5ForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" not in name:
                weight.normal_(0, 1.0 if "relative" in name else 0.4)
    return model.eval()


def prompts(batch, length, device="cpu", seed=0):
    """A padded batch, whose first row is full."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    lengths = torch.randint(1, length + 1, (batch, 1), generator=generator)
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def calls(fast, region):
    clusters = report(fast)["clusters"]
    return sum(each["calls"] for each in clusters if each["name"].startswith(f"{region}."))


def check(fast, model, region="step", **kwargs):
    """transformers' tokens, from the engines of `region`, or with None from transformers itself."""
    before = {name: calls(fast, name) for name in ("encoder", region)}
    misses = report(fast)["fallback_calls"]
    torch.manual_seed(7)
    expected = model.generate(**kwargs)
    torch.manual_seed(7)
    actual = fast.generate(**kwargs)
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert actual.tolist() == expected.tolist()
    assert report(fast)["fallback_calls"] == misses + (region is None), report(fast)["misses"]
    for name, count in before.items():
        assert (calls(fast, name) > count) == (region is not None)
    return actual
