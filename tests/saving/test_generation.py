"""A loaded generator gives transformers' tokens."""

import pytest
import torch

import blade_opt
from tests.generation.support import BACKENDS, check, prompts, untrained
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
