"""Tiny models whose outputs vary, and a check of tokens and engines together."""

import functools

import torch
from torch.nn.functional import pad
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
)

from blade_opt.compare import relative_error
from tests.support import report

VOCABULARY = 24
POSITIONS = 40
BACKENDS = {"cpu": "onnxruntime", "cuda": "fused"}
OPTIONS = [
    {},
    {"max_length": 6},
    {"max_new_tokens": 1},
    {"min_length": 14, "max_length": 20},
    {"min_new_tokens": 9, "max_new_tokens": 9},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "min_length": 25, "max_length": 30},
    {"no_repeat_ngram_size": 3, "min_length": 25, "max_length": 30},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
    {"forced_bos_token_id": 5, "forced_eos_token_id": 7, "max_length": 8},
    {"eos_token_id": [1, 2, 9], "pad_token_id": 4},
    {"eos_token_id": None, "forced_eos_token_id": None, "max_length": 12},
]
BEAM_OPTIONS = [
    {"length_penalty": 2.0},
    {"length_penalty": 0.0},
    {"length_penalty": -1.0},
    {"early_stopping": True, "length_penalty": 2.0},
    {"early_stopping": "never", "length_penalty": 2.0},
    {"num_return_sequences": 2},
]


def untrained(family, width=32):
    torch.manual_seed(1)
    tokens = {"vocab_size": VOCABULARY, "d_model": width}
    if family == "bart":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 2 * width}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = BartConfig(
            max_position_embeddings=POSITIONS, dropout=0.0, init_std=0.1, **tokens, **both
        )
        return BartForConditionalGeneration(config).eval()
    config = T5Config(
        d_kv=12,
        d_ff=2 * width,
        num_layers=2,
        num_heads=3,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=12,
        feed_forward_proj="gated-gelu" if family == "flan" else "relu",
        decoder_start_token_id=0,
        dropout_rate=0.0,
        **tokens,
    )
    return T5ForConditionalGeneration(config).eval()


@functools.cache
def trained(family, steps=120, width=32):
    """Half-way to copying its prompt: outputs follow the prompt, end early, and beams matter."""
    model = untrained(family, width)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        batch = prompts(32, 12, seed=100 + step)
        mask = pad(batch["attention_mask"], (0, 1))
        labels = pad(batch["input_ids"], (0, 1)).masked_fill(mask == 0, -100)
        labels.scatter_(1, mask.sum(1, keepdim=True), model.config.eos_token_id)
        model(**batch, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def prompts(batch, length, device="cpu", seed=0):
    """A padded batch, whose first row is full."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    lengths = torch.randint(1, length + 1, (batch, 1), generator=generator)
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def logits_error(fast, model, **kwargs):
    """The largest at any step, against transformers run on each beam's whole history."""
    errors = []
    with fast.decoding(**kwargs) as decoding:
        search, width = decoding.search, decoding.search.settings.width
        given = {k: kwargs[k].repeat_interleave(width, 0) for k in ("input_ids", "attention_mask")}
        encoded = model.get_encoder()(**given)
        decoding.start()
        for done in range(search.settings.max_length - 1):
            history = search.history.flatten(0, 1)[:, : done + 1]
            expected = model(**given, encoder_outputs=encoded, decoder_input_ids=history).logits
            logits = decoding.logits(done)
            errors.append(relative_error(logits, expected[:, -1]))
            search.advance(logits)
    return max(errors)


def check_up_to_ties(fast, model, **kwargs):
    """Each row is one that transformers gives, if its scores may be off by fp16's rounding.

    Two beams can be 5e-4 apart, and then transformers itself differs between fp16 and fp32.
    """
    filler = model.config.pad_token_id

    def rows(tokens):
        return pad(tokens, (0, POSITIONS - tokens.shape[1]), value=filler).tolist()

    def rounded(_, scores):
        return scores + 5e-3 * torch.randn_like(scores)

    actual, allowed = fast.generate(**kwargs), [rows(model.generate(**kwargs))]
    while not all(row in options for row, *options in zip(rows(actual), *allowed)):
        assert len(allowed) < 32, (actual.tolist(), allowed[0])
        allowed.append(rows(model.generate(**kwargs, logits_processor=[rounded])))
    return actual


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
