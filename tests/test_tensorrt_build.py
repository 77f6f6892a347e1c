"""TensorRT for RTX parses and builds without a GPU, so these use its real parser and builder.

It cannot run an engine here. The same models run on the GPU in the tests marked `gpu`.
"""

import sys
from dataclasses import replace

import onnx
import onnx.parser
import pytest
import torch
import torchvision
from torch import nn

from benchmarks import models
from blade_opt.backends.base import BuildError
from blade_opt.backends.onnx import convert
from blade_opt.backends.onnx.differences import TENSORRT
from blade_opt.backends.onnxruntime import OnnxRuntime
from blade_opt.backends.tensorrt.builder import Builder, profiles_for
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.ir.sizes import Range
from tests.support import Net, check, left_in_torch, optimize
from tests.test_known_differences import ON_FLOATS

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def built(monkeypatch):
    """TensorRT judges and builds each model; ONNX Runtime then runs that very file."""
    builder, plans, run_it = Builder(load_library()), [], OnnxRuntime.build_model

    def build_model(self, path, job):
        plans.append(builder.build(path, profiles_for(job.ranges), allow_tf32=False))
        return run_it(self, path, job)

    monkeypatch.setattr(OnnxRuntime, "dialect", replace(TENSORRT, always_tf32=True))
    monkeypatch.setattr(OnnxRuntime, "parse", lambda self, path: builder.parse(path))
    monkeypatch.setattr(OnnxRuntime, "build_model", build_model)
    monkeypatch.setattr(convert, "allows_tf32", lambda node: False)
    monkeypatch.setattr("blade_opt.backends.onnxruntime.with_nan_guard", lambda graph: None)
    return plans


def test_bert_is_one_engine_over_a_range(built):
    import transformers

    config = transformers.BertConfig(
        hidden_size=64, num_attention_heads=2, num_hidden_layers=1, intermediate_size=64
    )
    module = transformers.BertModel(config).eval()
    fast = optimize(module, [models.tokens(1, 8, "cpu"), models.tokens(3, 20, "cpu")])
    check(fast, module, **models.tokens(2, 11, "cpu").kwargs)
    assert len(built) == 1 and built[0].nbytes and not left_in_torch(fast)


@pytest.mark.parametrize("one_tensor", [False, True])
def test_attention_of_a_tensor_with_itself_is_not_fused(one_tensor, built, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "allows_tf32", lambda node: None)

    def body(m, x):
        return nn.functional.scaled_dot_product_attention(x, x.clone() if one_tensor else m.a(x), x)

    module, x = Net(body, 32).half(), torch.randn(1, 2, 16, 32).half()
    check(optimize(module, x, dump_dir=tmp_path), module, x)
    [path] = tmp_path.glob("*.onnx")
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert ("Attention" not in ops) == one_tensor and len(built) == 1


def test_half_precision_ops_round_once(built, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "allows_tf32", lambda node: None)
    module = Net(lambda m, x: nn.functional.gelu(m.norm(m.a(x))))
    module.norm = nn.LayerNorm(8)
    fast = optimize(module.half().eval(), torch.randn(4, 8).half(), dump_dir=tmp_path)
    check(fast, module, torch.randn(4, 8).half())
    [path] = tmp_path.glob("*.onnx")
    ops = [node.op_type for node in onnx.load(path).graph.node]
    for op in ("MatMul", "LayerNormalization", "Gelu"):
        assert ops[ops.index(op) - 1] == ops[ops.index(op) + 1] == "Cast"
    assert len(built) == 1 and not left_in_torch(fast)


def test_resnet_is_one_engine(built):
    module = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10).eval()
    fast = optimize(module, torch.randn(1, 3, 32, 32))
    check(fast, module, torch.randn(1, 3, 32, 32))
    assert len(built) == 1 and not left_in_torch(fast)


REWRITTEN = "amax amin max argmax max_pool maximum sign clamp_below clamp_above normalize"


@pytest.mark.parametrize("name", REWRITTEN.split())
def test_rewrites_that_keep_a_nan_or_an_infinity(name, built):
    module, x = Net(lambda m, x: ON_FLOATS[name](x)), torch.randn(4, 8)
    fast = optimize(module, x)
    x[1, 2], x[2, 3], x[3, 4] = torch.nan, torch.inf, -torch.inf
    check(fast, module, x)
    assert len(built) == 1 and not left_in_torch(fast)


def test_nearest_pixels_over_a_range(built):
    module = Net(lambda m, x: nn.functional.interpolate(x, (14, 22)))
    fast = optimize(module, [torch.randn(1, 2, 24, 32), torch.randn(1, 2, 80, 88)])
    check(fast, module, torch.randn(1, 2, 68, 76))
    assert len(built) == 1 and not left_in_torch(fast)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["linear", "bilinear", "trilinear"])
@pytest.mark.parametrize("wanted", [{"size": 7}, {"size": 1}, {"scale_factor": 2}], ids=str)
def test_linear_resizing_over_a_range(built, wanted, mode, align_corners):
    def image(side):
        return torch.randn(1, 2, *range(side, side + 1 + ["li", "bi", "tr"].index(mode[:2])))

    options = {**wanted, "mode": mode, "align_corners": align_corners}
    module = Net(lambda m, x: nn.functional.interpolate(x, **options))
    fast = optimize(module, [image(3), image(12)])
    for side in (5, 7, 10):
        check(fast, module, image(side))
    assert len(built) == 1 and not left_in_torch(fast)


def test_the_parser_says_what_it_cannot_take(built):
    boxes = torch.tensor([[0.0, 0, 0, 4, 4]])
    module = Net(lambda m, x: torchvision.ops.roi_align(nn.functional.relu(x), boxes, 2))
    fast = optimize(module, torch.randn(1, 2, 8, 8))
    check(fast, module, torch.randn(1, 2, 8, 8))
    assert left_in_torch(fast) == {"torchvision::roi_align": "unsupported"}


@pytest.fixture
def sum_of_two(tmp_path):
    text = (
        '<ir_version: 10, opset_import: ["": 21]> '
        "sum (float[A] x, float[B] y) => (float[C] z) { z = Add(x, y) }"
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "sum.onnx")
    return tmp_path / "sum.onnx"


def fixed(*shapes):
    return [Range(shapes, shapes, (shapes,))]


def test_a_build_never_calls_back_into_python(sum_of_two):
    builder = Builder(load_library())
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        assert builder.build(sum_of_two, fixed((2,), (2,)), allow_tf32=False).nbytes
    finally:
        sys.setprofile(None)
    assert "build" in called and not called & {"log", "report_error", "num_errors"}


def test_a_failed_build_gives_its_cause_and_spoils_no_other(sum_of_two, capfd):
    builder = Builder(load_library())
    with pytest.raises(BuildError, match="must be conformable"):
        builder.build(sum_of_two, fixed((2,), (3,)), allow_tf32=False)
    builder.parse(sum_of_two)
    assert builder.build(sum_of_two, fixed((3,), (3,)), allow_tf32=False).nbytes
    assert capfd.readouterr() == ("", "")
