"""What most tests need: a module from a function, and a check of answer and engines together."""

import copy

import torch
from torch import nn

import blade_opt
from blade_opt.compare import Tolerance, compare

BACKENDS = {"cpu": "onnxruntime", "cuda": "tensorrt"}


class Net(nn.Module):
    """Runs `body(self, ...)`, with two small layers at hand."""

    def __init__(self, body, width=8):
        super().__init__()
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)
        self.body = body
        self.eval()

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def optimize(module, samples, device="cpu", **options):
    """Moves the module, and uses the device's backend untimed, so that tiny models get engines."""
    module.to(device)
    return blade_opt.optimize(module, samples, **{"backend": BACKENDS[device], **options})


def report(fast):
    return blade_opt.report(fast).to_dict()


def engine_calls(fast):
    return sum(cluster["calls"] for cluster in report(fast)["clusters"])


def engine_ops(fast):
    return [op for cluster in report(fast)["clusters"] for op in cluster["ops"]]


def left_in_torch(fast):
    return {entry["op"]: entry["kind"] for entry in report(fast)["fallbacks"]}


def assert_close(actual, expected, tolerance=None):
    found = compare(actual, expected, Tolerance(tolerance))
    assert found.problem is None, found.problem


def check(fast, module, *args, engines=True, tolerance=None, **kwargs):
    """One call gives Torch's answer and Torch's arguments afterwards, on engines or not."""
    before, misses = engine_calls(fast), report(fast)["fallback_calls"]
    theirs = copy.deepcopy((args, kwargs))
    with torch.no_grad():
        expected = module(*theirs[0], **theirs[1])
    actual = fast(*args, **kwargs)
    assert_close(actual, expected, tolerance)
    assert_close((args, kwargs), theirs, tolerance)
    if engines:
        assert engine_calls(fast) > before, blade_opt.report(fast)
        assert report(fast)["fallback_calls"] == misses, blade_opt.report(fast)
    elif engines is not None:
        assert engine_calls(fast) == before, blade_opt.report(fast)
        assert report(fast)["fallback_calls"] == misses + 1, blade_opt.report(fast)
    return actual
