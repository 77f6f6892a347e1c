import os

import pytest
import torch

from blade_opt import timing
from blade_opt.pipeline import finishing, racing

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a busy core slow every op
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def timings(monkeypatch):
    """Milliseconds by rival, which `auto` reads in place of the clock. By default, engines win."""
    scripted = {"torch": 0.2, "original": 0.2}
    noise = [1, 1, 1, 1, 1, 9, 9, 9, 9, 9]  # as when another process takes the cores

    def race(rivals, device, schedule):
        ran = timing.race(rivals, device, timing.Schedule(iterations=1, warmup=0))
        return {
            name: [scripted.get(name, 0.01) * (n if name == "onnxruntime" else 1) for n in noise]
            for name in ran
        }

    monkeypatch.setattr(racing, "race", race)
    monkeypatch.setattr(finishing, "race", race)
    return scripted


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, device=device, **options)
