"""`blade-opt optimize`, `triton` and `doctor`."""

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import blade_opt
from blade_opt.capture import torchscript
from blade_opt.cli import app
from blade_opt.cli.loading import load_model
from tests.saving.support import batches
from tests.support import check


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_from_a_model_file_to_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval()
    torchscript.save(torchscript.script(module), "model.pt")
    torch.save(batches(), "samples.pt")
    (tmp_path / "blade.yaml").write_text("backend: onnxruntime\nshapes: {input: {max: [32, 8]}}")
    given = ["model.pt", "--inputs", "samples.pt", "--config", "blade.yaml"]
    with pytest.raises(blade_opt.BladeError, match="--out"):
        run("optimize", *given, "--out", "missing/model.blade")
    assert "onnxruntime" in run("optimize", *given, "--out", "model.blade")
    check(load_model("model.blade"), module, torch.randn(30, 8))
    run("triton", "model.blade", "--out", "models", "--name", "mlp", "--batching")
    assert "max_batch_size: 32" in (tmp_path / "models/mlp/config.pbtxt").read_text()
    run("triton", *given, "--out", "models", "--name", "mlp")
    check(blade_opt.load("models/mlp/2/model.blade"), module, torch.randn(30, 8))


def test_doctor_tries_each_backend_and_says_what_to_install(monkeypatch):
    monkeypatch.setattr("blade_opt.backends.inductor.shutil.which", lambda name: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    output = run("doctor")
    assert f"torch {torch.__version__.partition('+')[0]}" in output
    assert "onnxruntime on cpu: builds, runs and agrees" in output
    assert "inductor on cpu: not usable: Inductor needs a C++ compiler: install" in output
    assert "tensorrt on cuda: not usable" in output


@pytest.mark.gpu
def test_doctor_on_a_gpu():
    output = run("doctor")
    for backend in ("tensorrt", "fused", "inductor"):
        assert f"{backend} on cuda: builds, runs and agrees" in output
