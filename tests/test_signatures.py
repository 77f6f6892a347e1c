"""The result is called like the module, and answers in the same containers."""

import inspect
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blade_opt
from tests.support import Net, assert_close, check, engine_calls, left_in_torch, optimize, report

if TYPE_CHECKING:
    from torch import Tensor

Pair = namedtuple("Pair", "first second")


@dataclass
class Scores:
    logits: torch.Tensor
    note: str = "ok"


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, batch, scale=2.0, *, mask=None, mode="sum"):
        y = self.layer(x) * scale + batch["image"] - batch["extra"][1]
        y = y if mask is None else y * mask
        return {"y": y, "parts": [Pair(y + 1, (None, 3))], "scores": Scores(getattr(y, mode)(1))}


def test_keywords_defaults_and_containers(device, randn):
    def batch(n):
        return {"image": randn(n, 8), "extra": [randn(1), randn(n, 8)]}

    module = Flexible().eval()
    samples = [(randn(2, 8), batch(2)), blade_opt.Sample(randn(5, 8), batch=batch(5))]
    samples.append({"x": randn(2, 8), "batch": batch(2), "mask": randn(2, 8), "mode": "mean"})
    fast = optimize(module, samples, device, require_full_compilation=True)
    check(fast, module, randn(3, 8), batch(3))
    check(fast, module, batch=batch(4), x=randn(4, 8), scale=2.0, mask=None)
    check(fast, module, randn(2, 8), batch(2), mode="mean", mask=randn(2, 8))
    check(fast, module, randn(3, 8), batch(3), 3.0, engines=False)
    assert inspect.signature(fast.forward) == inspect.signature(module.forward)
    names = [each["name"] for each in report(fast)["inputs"]]
    assert names == ["x", "batch.image", "batch.extra.0", "batch.extra.1", "mask"]


def test_keyword_order_does_not_swap_tensors():
    module = Net(lambda m, x, y: m.a(x) - y)
    x, y = torch.randn(2, 2, 8)
    fast = optimize(module, {"x": x, "y": y})
    check(fast, module, x=x, y=y)
    check(fast, module, y=y, x=x, engines=None)


def test_ordered_dict_and_sizes_come_back_as_they_were():
    module = Net(lambda m, x: (OrderedDict(y=m.a(x)), x.shape, x.shape[0] * 2, x.max(1)))
    fast = optimize(module, [torch.randn(2, 8), torch.randn(6, 8)])
    check(fast, module, torch.randn(3, 8))


@pytest.mark.parametrize(
    "samples",
    [
        lambda x: x,
        lambda x: (x,),
        lambda x: {"input": x},
        lambda x: [[x], [x]],
        lambda x: (row for row in [x]),
        lambda x: DataLoader(TensorDataset(x), batch_size=4),
        blade_opt.Sample,
    ],
)
def test_every_form_of_samples(samples):
    module = nn.Linear(8, 2).eval()
    check(optimize(module, samples(torch.randn(4, 8))), module, torch.randn(4, 8))


def test_int_argument_varies_over_its_range():
    module = Net(lambda m, x, k: m.a(x)[:, :k] * k)
    fast = optimize(module, [(torch.randn(2, 8), 2), (torch.randn(2, 8), 6)])
    check(fast, module, torch.randn(2, 8), 4)
    check(fast, module, torch.randn(2, 8), -1, engines=False)


def test_argument_that_cannot_be_guarded_keeps_children_in_engines():
    module = Net(lambda m, x, after: after(m.a(x)))
    fast = optimize(module, (torch.randn(2, 8), lambda y: y + 1))
    check(fast, module, torch.randn(2, 8), lambda y: y * 3)
    assert left_in_torch(fast) == {"Net.forward": "not_captured"}


def test_transformers_output_classes_and_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
    module = transformers.GPT2LMHeadModel(config).eval()
    samples = [{"input_ids": torch.randint(50, shape)} for shape in [(1, 4), (3, 9)]]
    fast = optimize(module, samples)
    output = check(fast, module, torch.randint(50, (2, 6)))
    assert output.logits is output["logits"]
    assert output.past_key_values.get_seq_length() == 6
    assert len(report(fast)["clusters"]) == 1
    assert fast.config.n_layer == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_call_that_repeats_does_not_open_the_way_for_others(device, randn):
    class Pair(Net):
        def forward(self, x, y):
            return self.a(x) - 2 * y if x is not y else x

    module, (x, y) = Pair(None), randn(2, 4, 8)
    fast = optimize(module, (x, y), device)

    def repeated():
        for _ in range(3):
            assert_close(fast(x=x, y=y), module(x, y))
        return fast

    assert_close(repeated()(y=y, x=x), module(x, y))
    assert_close(repeated()(y=x, x=y), module(y, x))
    assert repeated()(x=x, y=x) is x
    assert repeated()(x=x, y=y.clone().requires_grad_()).requires_grad
    for other in (y[:1], y.double(), 3, y.t().contiguous().t()):
        assert_close(repeated()(x=x, y=other), module(x, other))
    with pytest.raises(RuntimeError, match=r"(?i)nested"):
        repeated()(x=x, y=torch.nested.nested_tensor([y, y[:1]]))
    with torch.autocast(device):
        assert_close(fast(x=x, y=y), module(x, y), 1e-6)
    assert engine_calls(fast) >= 27


def test_autocast_is_seen_after_a_repeated_call_without_tensors(device):
    module = Net(lambda m: m.a(m.b.weight))
    fast = optimize(module, blade_opt.Sample(), device)
    assert [fast().dtype for _ in range(3)] == [torch.float32] * 3
    with torch.autocast(device):
        assert_close(fast(), module())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("whole", [True, False])
def test_annotations_that_only_a_type_checker_can_resolve(whole, tmp_path):
    class Layer(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x).relu()

    class Outer(nn.Sequential):
        def forward(self, x: Tensor, unused: Tensor | None = None) -> Tensor:
            return self[0](x if whole else torch.from_numpy(x.numpy() + 1))

    module = Outer(Layer(8, 8)).eval()
    fast = optimize(module, [torch.randn(2, 8), torch.randn(5, 8)])
    assert ("Outer.forward" in left_in_torch(fast)) != whole
    check(fast, module, torch.randn(3, 8))
    blade_opt.save(fast, tmp_path / "model.blade")
    check(blade_opt.load(tmp_path / "model.blade", module=module), module, torch.randn(3, 8))
    if whole:
        assert blade_opt.export_triton(fast, tmp_path, "model").is_dir()
