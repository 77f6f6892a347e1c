"""The `torch.compile` backend."""

import copy
import gc
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt import compiling
from tests.support import BACKENDS, Net, assert_close


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    gc.collect()
    with torch.no_grad():
        yield


def compiled(module, device="cpu", dynamic=None, **options):
    options = {"backend": BACKENDS[device], **options}
    return torch.compile(module.to(device), backend="blade_opt", dynamic=dynamic, options=options)


def reports():
    return [each.to_dict() for each in blade_opt.compiled_reports()]


def agrees(fast, module, *args):
    """Torch's answer, and the number of engines that ran for it."""

    def calls():
        graphs = compiling.graphs._graphs.values()
        built = [slot.built.fast for g in graphs for slot in g.slots.values() if slot.built]
        return {
            b: sum(c["calls"] for c in blade_opt.report(b).to_dict()["clusters"]) for b in built
        }

    before = calls()
    assert_close(fast(*args), module(*args))
    return sum(count - before.get(each, 0) for each, count in calls().items())


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["blade_opt"]
    assert EntryPoint("blade_opt", target, "").load() is compiling.backend


def with_a_break(m, x):
    y = m.a(x).relu()
    return m.b(y) if y.sum() > 0 else y


def test_graph_breaks(device, randn):
    module = Net(with_a_break)
    fast = compiled(module, device)
    assert agrees(fast, module, randn(2, 8)) == 2
    assert agrees(fast, module, randn(2, 8)) == 2
    [cluster] = reports()[-2]["clusters"]
    assert [each["max"] for each in cluster["inputs"]] == [[2, 8]]  # the weights are inside
    assert f"test_compile.py:{with_a_break.__code__.co_firstlineno + 1}" in cluster["sources"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamic_shapes(dynamic, device, randn):
    module = Net(lambda m, x, n: m.c(m.a(x)).view(x.shape[0] * x.shape[1], -1) * n)
    module.c = nn.LayerNorm(8)
    fast = compiled(module, device, dynamic)
    for batch, length, n in [(2, 3, 2), (4, 5, 3), (7, 2, 4), (3, 9, 2), (40, 3, 5), (50, 4, 5)]:
        assert agrees(fast, module, randn(batch, length, 8), n) == 1
    assert reports()[-1]["inputs"][0]["max"][0] == 160


def test_a_float_that_changes():
    module = Net(lambda m, x, scale: m.a(x) * scale)
    fast = compiled(module, dynamic=True)
    assert [agrees(fast, module, torch.randn(3, 8), scale) for scale in (0.5, 0.5, 2.5)] == [1] * 3


def test_mark_dynamic_sets_the_range():
    module, x = Net(lambda m, x: m.a(x)), torch.randn(3, 8)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=100)
    assert agrees(compiled(module), module, x) == 1
    assert reports()[-1]["inputs"][0]["max"] == [100, 8]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].weight.mul_(2),
        lambda m: m[0].weight.data.mul_(2),
        lambda m: setattr(m[0].weight, "data", torch.randn(8, 8)),
        lambda m: setattr(m[0], "weight", nn.Parameter(torch.randn(8, 8))),
        lambda m: m[0].load_state_dict(nn.Linear(8, 8).state_dict()),
        lambda m: m[1].running_mean.data.add_(1),
        lambda m: m[0].bias.detach().numpy().fill(3),
    ],
)
def test_changed_weights_never_give_a_stale_answer(change):
    module, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(2, 8)
    fast = compiled(module)
    assert agrees(fast, module, x) == agrees(fast, module, x) == 1
    change(module)
    assert agrees(fast, module, x) == 1


def test_a_weight_that_two_graphs_share(device, randn):
    module, x = Net(lambda m, x, flag: m.a(x).relu() if flag else m.a(x).tanh()), randn(2, 8)
    fast = compiled(module, device)
    for _ in range(2):
        for flag in (True, False, True, False):
            assert agrees(fast, module, x, flag) == 1
        module.a.weight.data.neg_()


def test_a_numpy_view_from_before_and_weights_that_keep_changing():
    module, x = Net(lambda m, x: m.a(x)), torch.randn(2, 8)
    view, fast, ran = module.a.bias.detach().numpy(), compiled(module), []
    for _ in range(6):
        ran.append(agrees(fast, module, x))
        view += 1
    assert ran == [1, 1, 1, 1, 0, 0]


def test_modules_of_one_class_keep_their_own_weights():
    one, other, x = Net(with_a_break), Net(with_a_break), torch.randn(2, 8)
    pairs = [(compiled(one), one), (compiled(other), other)]
    assert [agrees(fast, module, x) for fast, module in pairs * 2] == [2] * 4


def test_a_written_buffer_is_the_modules_own():
    module, x = Net(lambda m, x: m.a(x) + m.count.add_(1)), torch.randn(2, 8)
    module.register_buffer("count", torch.zeros(()))
    twin, fast = copy.deepcopy(module), compiled(module)
    assert [agrees(fast, twin, x) for _ in range(3)] == [1] * 3
    assert module.count == 3


def test_inference_mode(device, randn):
    module = Net(lambda m, x: m.a(x))
    fast = compiled(module, device)
    with torch.inference_mode():
        for _ in range(2):
            assert agrees(fast, module, randn(2, 8)) == 1
            module.a.weight.neg_()


def test_gradients_flow_in_torch(caplog):
    module, x = Net(lambda m, x: m.a(x)), torch.randn(2, 8)
    with torch.enable_grad():
        compiled(module)(x).sum().backward()
    assert_close(module.a.bias.grad, torch.full((8,), 2.0))
    assert "torch.no_grad()" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerence": 1}, "Did you mean 'tolerance'"),
        ({"shapes": {"x": {"max": [4, 8]}}}, "mark_dynamic"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(blade_opt.ConfigError, match=message):
        compiled(Net(lambda m, x: m.a(x)), **options)(torch.randn(2, 8))
