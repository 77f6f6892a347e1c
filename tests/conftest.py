import os

import pytest
import torch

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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, device=device, **options)
