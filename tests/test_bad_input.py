"""Each mistake gets a BladeError that names its cause."""

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt.capture import torchscript
from tests.support import Net, check, optimize, report

X = torch.randn(2, 8)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "No samples"),
        (None, {}, "must be one call or many"),
        ([X, (X, X)], {}, r"Sample 1 does not fit forward\(input\)"),
        ({"inptu": X}, {}, "unknown input 'inptu'. Did you mean 'input'"),
        ([X, X, X[:, :3]], {}, "Sample 2 makes the module raise RuntimeError: (addmm: )?mat1"),
        ([X, X.to("meta")], {}, "Sample 1 mixes devices: input is on meta"),
        (X, {"tolerence": 1}, "Did you mean 'tolerance'"),
        (X, {"tolerance": -1}, "tolerance must be"),
        (X, {"backend": "tvm"}, "backend must be one of"),
        (X, {"backend": "tensorrt"}, "cannot serve a module on cpu"),
        (X, {"min_block_size": True}, "min_block_size must be"),
        (X, {"torch_executed_ops": ["aten::geluu"]}, "Did you mean 'aten::gelu"),
        (X, {"torch_executed_modules": ["head"]}, "no module 'head'"),
        (X, {"shapes": {"inputs": {"max": [4, 8]}}}, "Did you mean 'input'"),
        (X, {"shapes": {"input": {"maxx": [4, 8]}}}, "Did you mean 'max'"),
        (X, {"shapes": {"input": {"min": [5, 8], "max": [4, 8]}}}, r"min \[5, 8\] is above max"),
        (X, {"shapes": {"input": {"opt": [9, 8], "max": [4, 8]}}}, r"opt \[9, 8\] is above max"),
        (X, {"shapes": {"input": {"max": [4]}}}, "shapes.input.max .* rank 1"),
        (X, {"shapes": {"input": {"max": [4.5, 8]}}}, "shapes.input.max must be"),
        (X, {"config": "no/such.yaml"}, "Cannot read the config no/such.yaml"),
        (X, {"config": 3}, "config must be"),
    ],
)
def test_mistakes(samples, options, message):
    with pytest.raises(blade_opt.BladeError, match=message):
        blade_opt.optimize(nn.Linear(8, 8).eval(), samples, **options)


def test_not_a_module():
    with pytest.raises(blade_opt.BladeError, match="not a builtin"):
        blade_opt.optimize(torch.relu, X)
    with pytest.raises(blade_opt.BladeError, match="not a Linear"):
        blade_opt.report(nn.Linear(8, 8))


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script])
@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(8)])
def test_training_mode_is_refused_where_it_matters(layer, wrap):
    with pytest.raises(blade_opt.BladeError, match=r"\.eval\(\)"):
        blade_opt.optimize(wrap(nn.Sequential(nn.Linear(8, 8), layer)), X)


def test_training_mode_is_accepted_where_it_does_not():
    module = Net(lambda m, x: m.a(x)).train()
    check(optimize(module, X), module, X)
    assert module.training


YAML = "backend: onnxruntime\ntolerance: 1e-3\nshapes:\n  input: {min: [1, 8], max: [9, 8]}\n"


@pytest.mark.parametrize(
    "data",
    [
        YAML.encode(),
        YAML.encode("utf-8-sig"),
        YAML.replace("\n", "\r\n").encode(),
        YAML.encode("utf-16"),
    ],
)
def test_yaml_as_people_save_it(data, tmp_path):
    (tmp_path / "blade.yaml").write_bytes(data)
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, X, tmp_path / "blade.yaml", on_miss="raise")
    assert report(fast)["inputs"][0]["max"] == [9, 8]
    check(fast, module, torch.randn(9, 8))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend: auto\nshapes: [1\non_miss: torch\n", "line 3"),
        ("backend: auto\n\tshapes: 1\n", "line 2"),
        ("backend: auto\nbackend: inductor\n", "line 2: duplicate key 'backend'"),
        ("backend:auto\n", "space after the colon"),
        ("shapes: " + "[" * 5000, "nested more than 16"),
        ("# " + "x" * 300_000, "larger than the limit"),
        ("backend: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("tolerance: 0,001\n", "tolerance must be"),
        ("backend:\xa0auto\non_miss: torch\n", "Line 1 has a no-break space"),
        ("shapes:\n  input: {max: [4, 8], max: [9, 8]}\n", "line 2: duplicate key 'max'"),
    ],
    ids=range(10),
)
def test_broken_yaml(text, message, tmp_path):
    (tmp_path / "blade.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(blade_opt.ConfigError, match=message):
        blade_opt.optimize(nn.Linear(8, 8).eval(), X, tmp_path / "blade.yaml")


def test_keyword_options_override_a_config_object():
    config = blade_opt.Config(backend="inductor", shapes={"input": {"max": [5, 8]}})
    fast = blade_opt.optimize(nn.Linear(8, 8).eval(), X, config, backend="onnxruntime")
    [cluster] = report(fast)["clusters"]
    assert (cluster["backend"], cluster["inputs"][0]["max"]) == ("onnxruntime", [5, 8])
