"""`nn.Transformer` and its parts, whose fast paths give other values than a trace would."""

import pytest
import torch
from torch import nn

from blade_opt.capture import torchscript
from tests.support import Net, check, engine_ops, left_in_torch, optimize


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options).eval()


def padded(*lengths, width=5):
    return (
        torch.randn(len(lengths), width, 8),
        None,
        torch.arange(width) >= torch.tensor([lengths]).T,
    )


@pytest.mark.parametrize("inside", [False, True])
def test_padding_gives_zeros_though_no_sample_had_any(inside):
    module = encoder()
    if inside:
        module, module.encoder = Net(lambda m, *args: m.a(m.encoder(*args))), module
    fast = optimize(module, [padded(2, width=2), padded(6, 6, 6, width=6)])
    assert not left_in_torch(fast)
    check(fast, module, *padded(5, 2))
    check(fast, module, *padded(3))
    x, _, padding = padded(4, 2)
    check(fast, module, x, None, padding.flip(1))  # Torch computes padding that starts a row
    check(fast, module, x.masked_fill(padding[..., None], torch.nan), None, padding, engines=None)


def test_unchecked_padding_is_only_counted():
    module = encoder()
    module.mask_check = False
    x, _, padding = padded(5, 2)
    check(optimize(module, padded(5, 5)), module, x, None, padding.flip(1))


@pytest.mark.parametrize("heads", [1, 2])
def test_a_mask_of_floats_is_added_only_off_the_fast_path(heads):
    module = nn.TransformerEncoderLayer(8, heads, 16, batch_first=True).eval()
    fast = optimize(module, (torch.randn(2, 4, 8), torch.zeros(4, 4)))
    check(fast, module, torch.randn(2, 4, 8), torch.ones(4, 4).triu(1))


def test_a_mask_is_not_read_to_see_if_it_is_causal():
    module = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    causal = module.generate_square_subsequent_mask(4)
    fast = optimize(module, (torch.randn(2, 5, 8), torch.randn(2, 4, 8), None, causal))
    assert not left_in_torch(fast)
    for mask in (causal, causal.T):
        check(fast, module, torch.randn(2, 5, 8), torch.randn(2, 4, 8), None, mask)


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"norm_first": True}])
def test_scripted_encoder(options):
    module = torchscript.script(encoder(**options))
    fast = optimize(module, [padded(2, width=2), padded(6, 3, 6, width=6)])
    assert engine_ops(fast).count("aten::scaled_dot_product_attention") == 2
    check(fast, module, *padded(5, 2))


def test_scripted_encoder_on_nested_tensors():
    whole = nn.Sequential(encoder(), nn.Linear(8, 2)).eval()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = whole

        def forward(self, x, padding):
            return self.head(self.encoder(x, src_key_padding_mask=padding))

    module = torchscript.script(Model().eval())
    fast = optimize(module, [padded(2, width=2)[::2], padded(6, 3, 6, width=6)[::2]])
    check(fast, module, *padded(5, 2)[::2])


@pytest.mark.parametrize("need_weights", [False, True])
def test_scripted_attention(need_weights):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.need_weights = need_weights

        def forward(self, x, padding):
            mixed, weights = self.attention(x, x, x, padding, self.need_weights)
            return mixed, weights if self.need_weights else None

    module = torchscript.script(Model().eval())
    fast = optimize(module, padded(5, 3)[::2])
    assert "aten::linear" in engine_ops(fast)
    check(fast, module, *padded(1, 4)[::2])
