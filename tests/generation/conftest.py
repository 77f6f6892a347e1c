import copy
import functools

import pytest

import blade_opt
from tests.generation.support import BACKENDS, prompts, trained


@functools.cache
def _prepared(family, device):
    model = copy.deepcopy(trained(family)).to(device)
    samples = [{**prompts(5, 20, device), "num_beams": 4, "max_length": 36}]
    return blade_opt.optimize_generation(model, samples, backend=BACKENDS[device]), model


@pytest.fixture(params=["t5", "bart"])
def pair(request, device):
    """The optimized model and the original, prepared once for all tests."""
    return _prepared(request.param, device)


@pytest.fixture
def bart(device):
    return _prepared("bart", device)
