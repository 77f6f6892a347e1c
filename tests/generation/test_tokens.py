"""The same tokens as transformers, on engines."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

from tests.generation.support import (
    BEAM_OPTIONS,
    OPTIONS,
    calls,
    check,
    logits_error,
    prompts,
)
from tests.support import report


@pytest.mark.parametrize("beams", [1, 2, 4])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 9), (2, 20), (5, 11)])
def test_batches_and_beams(pair, device, batch, length, beams):
    check(*pair, **prompts(batch, length, device), num_beams=beams)


def test_rows_differ_and_end_at_different_times(pair, device):
    output = check(*pair, **prompts(5, 11, device))
    ends = (output[:, 1:] == pair[1].config.eos_token_id).int().argmax(1)
    assert len(ends.unique()) > 2


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(pair, device, options, beams):
    check(*pair, **prompts(4, 10, device, seed=1), num_beams=beams, **options)


@pytest.mark.parametrize("options", BEAM_OPTIONS, ids=str)
def test_beam_options(pair, device, options):
    check(*pair, **prompts(5, 10, device, seed=2), num_beams=4, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.8, "top_k": 0},
        {"temperature": 0.5, "top_k": 0},
        {"top_k": 3},
        {"top_p": 0.7, "temperature": 2.0},
        {"num_return_sequences": 3, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_sampling_draws_the_same_tokens_from_the_same_seed(pair, device, options):
    check(*pair, **prompts(3, 10, device), do_sample=True, **options)


@pytest.mark.parametrize("beams", [1, 4])
def test_logits_at_every_step(pair, device, beams):
    assert logits_error(*pair, **prompts(3, 17, device), num_beams=beams, max_length=36) < 1e-3


def test_forms_of_a_call(bart, device):
    batch = prompts(3, 10, device)
    check(*bart, inputs=batch["input_ids"].int())
    check(*bart, **batch, generation_config=GenerationConfig(num_beams=2, max_new_tokens=4))
    check(*bart, **batch, output_scores=False, bad_words_ids=None, use_cache=False)
    check(*bart, **{name: tensor.flip(1) for name, tensor in batch.items()})
    with torch.inference_mode():
        check(*bart, **batch, num_beams=3, length_penalty=1.1)
    check(*bart, **batch, num_beams=3, length_penalty=1.1)


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens)

    def end(self):
        self.events.append(torch.empty(0))


def test_streamer_gets_what_transformers_gives_it(pair, device):
    ours, theirs = Recorder(), Recorder()
    before = calls(pair[0], "step")
    output = pair[0].generate(**prompts(3, 8, device), streamer=ours)
    pair[1].generate(**prompts(3, 8, device), streamer=theirs)
    assert [each.tolist() for each in ours.events] == [each.tolist() for each in theirs.events]
    assert calls(pair[0], "step") - before == output.shape[1] - 1


def test_a_short_output_stops_early(bart, device):
    before = calls(bart[0], "step")
    output = check(*bart, **prompts(1, 3, device), max_length=36)
    assert calls(bart[0], "step") - before < output.shape[1] + 8 < 20


def test_threads(bart, device):
    fast, model = bart
    given = [{**prompts(1 + n % 3, 9, device, seed=n), "num_beams": 1 + n % 2} for n in range(24)]
    expected = [model.generate(**call).tolist() for call in given]
    before, misses = calls(fast, "step"), report(fast)["fallback_calls"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: fast.generate(**call).tolist(), given)) == expected
    assert calls(fast, "step") > before
    assert report(fast)["fallback_calls"] == misses
