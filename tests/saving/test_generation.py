"""A loaded generator gives transformers' tokens."""

import pytest
import torch

import blade_opt
from blade_opt.generation import recalling
from blade_opt.pipeline import regions
from tests.generation.support import BACKENDS, check, logits_error, prompts, untrained
from tests.saving.support import reloaded


def test_generation_survives(tmp_path, device):
    model = untrained("bart").to(device)
    sample = {**prompts(3, 9, device), "num_beams": 2, "max_length": 10}
    fast = blade_opt.optimize_generation(model, sample, backend=BACKENDS[device])
    loaded = reloaded(fast, tmp_path)
    check(loaded, model, **prompts(2, 7, device), num_beams=2, max_length=8)
    longer = prompts(4, 12, device)
    with torch.no_grad():
        assert torch.equal(
            loaded.generate(**longer, max_length=6), model.generate(**longer, max_length=6)
        )
    if device == "cuda":
        with pytest.warns(UserWarning, match="fall back to Torch on cpu"):
            on_cpu = reloaded(fast, tmp_path, device="cpu")
        expected = model.generate(**prompts(2, 7, device), max_length=8)
        assert on_cpu.generate(**prompts(2, 7), max_length=8).tolist() == expected.tolist()
    unusual = {**prompts(2, 7, device), "bad_words_ids": [[5]], "max_length": 8}
    with pytest.raises(blade_opt.BladeError, match="needs the transformers model"):
        loaded.generate(**unusual)
    check(reloaded(loaded, tmp_path, module=model), model, region=None, **unusual)
    model.lm_head.weight.data += 1
    with pytest.raises(blade_opt.BladeError, match="other values"):
        reloaded(loaded, tmp_path, module=model)


def test_a_cached_generator_is_not_traced_again(device, monkeypatch):
    traces, export = [], regions.export
    monkeypatch.setattr(regions, "export", lambda *given: traces.append(1) or export(*given))
    model, sample = untrained("t5").to(device), {**prompts(1, 6, device), "max_length": 6}

    def is_traced():
        traces.clear()
        fast = blade_opt.optimize_generation(model, sample, backend=BACKENDS[device])
        check(fast, model, **prompts(1, 5, device), max_length=5)
        assert logits_error(fast, model, **sample) < 1e-4
        return bool(traces)

    assert is_traced() and not is_traced()
    model.decoder.final_layer_norm.variance_epsilon = 0.5
    assert is_traced()
    # No key can see this edit, so the check on the samples must.
    rsqrt = torch.rsqrt
    monkeypatch.setattr(torch, "rsqrt", lambda x: rsqrt(x + 1))
    assert is_traced()


def test_the_key_of_a_model_covers_what_a_trace_would_see(monkeypatch):
    def described(edit=lambda model: None):
        model = untrained("t5")
        edit(model)
        return recalling.describe_model(model)

    class Own(torch.nn.Identity):
        pass

    assert described() == described() is not None
    assert all(recalling.describe_model(untrained(family)) for family in ("flan", "bart"))
    for edit in (
        lambda model: model.shared.weight.data[0].add_(1e-6),
        lambda model: setattr(model.config, "scale_decoder_outputs", False),
        lambda model: setattr(model.encoder, "dropout", torch.nn.Tanh()),
    ):
        assert described(edit) not in (None, described())
    for edit in (
        lambda model: setattr(model.encoder, "dropout", Own()),
        lambda model: setattr(model.lm_head, "forward", torch.relu),
        lambda model: model.lm_head.register_forward_hook(lambda *_: None),
    ):
        assert described(edit) is None
    attention = type(untrained("t5").encoder.block[0].layer[0].SelfAttention)
    monkeypatch.setattr(attention, "compute_bias", lambda *_: None)
    assert described() is None
