"""What goes to transformers, and what is refused."""

import json

import pytest
import torch
from transformers import BartModel, LogitsProcessorList, SuppressTokensLogitsProcessor

import blade_opt
from blade_opt import BladeError, ConfigError, SampleError
from blade_opt.generation.generator import Generator
from blade_opt.runtime.module import session_of
from tests.generation.support import POSITIONS, VOCABULARY, check, prompts, untrained
from tests.support import report


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words_ids": [[5], [14]]},
        {"encoder_no_repeat_ngram_size": 1},
        {"do_sample": True, "num_beams": 2},
        {"do_sample": True, "min_p": 0.3},
        {"num_beams": 5},
        {"max_length": 37},
    ],
    ids=str,
)
def test_other_options_go_to_transformers(bart, device, options):
    check(*bart, None, **prompts(2, 8, device), **options)


def test_other_arguments_and_sizes_go_to_transformers(bart, device):
    rules = LogitsProcessorList([SuppressTokensLogitsProcessor([5, 14], device=device)])
    check(*bart, None, **prompts(2, 8, device), logits_processor=rules)
    check(*bart, None, **prompts(1, 8, device), decoder_input_ids=torch.tensor([[2, 7]]).to(device))
    check(*bart, None, inputs_embeds=torch.randn(1, 4, 32, device=device))
    check(*bart, None, **prompts(6, 8, device))
    check(*bart, None, **prompts(1, 21, device))
    output = bart[0].generate(**prompts(1, 8, device), return_dict_in_generate=True)
    assert output.sequences.tolist() == bart[1].generate(**prompts(1, 8, device)).tolist()
    assert "outside the prepared ranges: batch 6, above 5" in report(bart[0])["misses"]


@pytest.mark.parametrize(
    "options", [{"num_beam": 2}, {"max_new_tokens": 0}, {"num_return_sequences": 2}], ids=str
)
def test_wrong_options_raise_as_in_transformers(bart, device, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bart[0].generate(**prompts(1, 8, device), **options)


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({}, "empty"),
        ({"input_ids": ones(1, 0)}, "empty"),
        ({"input_ids": ones(2, 3), "attention_mask": torch.eye(3)[:2] * torch.eye(2, 1)}, "empty"),
        ({"input_ids": ones(3)}, r"\[batch, length\]"),
        ({"input_ids": [[3, 4]]}, "return_tensors"),
        ({"input_ids": torch.ones(1, 3)}, "token ids"),
        ({"input_ids": ones(1, 3) * VOCABULARY}, "outside the vocabulary"),
        ({"input_ids": -ones(1, 3), "bad_words_ids": [[5]]}, "outside the vocabulary"),
        ({"input_ids": ones(2, 3), "attention_mask": ones(1, 3)}, "attention_mask must"),
        ({"input_ids": ones(1, POSITIONS + 1)}, f"only {POSITIONS} positions"),
    ],
)
def test_bad_prompts_raise_and_the_next_call_works(bart, device, call, message):
    moved = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in call.items()}
    with pytest.raises(BladeError, match=message):
        bart[0].generate(**moved)
    check(*bart, **prompts(2, 8, device))


def test_bad_models_samples_and_options():
    model, sample = untrained("bart"), prompts(1, 4)
    for other in (torch.nn.Linear(2, 2), BartModel(model.config), "t5-small"):
        with pytest.raises(BladeError, match="takes an encoder-decoder model"):
            blade_opt.optimize_generation(other, sample)
    with pytest.raises(SampleError, match=r"Sample 1 .* outside the vocabulary"):
        blade_opt.optimize_generation(model, [sample, {"input_ids": ones(1, 2) * 99}])
    with pytest.raises(SampleError, match="No samples"):
        blade_opt.optimize_generation(model, [])
    with pytest.raises(ConfigError, match="Did you mean 'input_ids'"):
        blade_opt.optimize_generation(model, sample, shapes={"input_id": {"max": [2, 8]}})
    with pytest.raises(BladeError, match="training mode"):
        blade_opt.optimize_generation(model.train(), sample)


def test_modules_and_plain_state_are_enough_to_generate(bart, device, monkeypatch):
    fast, model = bart
    for module in fast.modules.values():  # a new generator takes over its modules' counters
        plan = session_of(module).plan
        monkeypatch.setattr(plan, "misses", plan.misses)
    rebuilt = Generator(fast.modules, json.loads(json.dumps(fast.state)))
    blade_opt.warmup(rebuilt, prompts(2, 5, device))
    check(rebuilt, model, **prompts(2, 8, device), num_beams=2)
    large = {**prompts(6, 25, device), "num_beams": 5, "max_length": 40}
    assert rebuilt.generate(**large).tolist() == model.generate(**large).tolist()
    assert "outside the prepared ranges: batch 6, above 5" in report(rebuilt)["misses"]
    with pytest.raises(BladeError, match="needs the transformers model"):
        rebuilt.generate(**prompts(2, 8, device), bad_words_ids=[[5]])
