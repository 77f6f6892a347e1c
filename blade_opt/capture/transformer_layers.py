"""Stand-ins for the fast paths of `nn.Transformer` and its parts, which tracing cannot follow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional as F


def zeroing_padding(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`nn.TransformerEncoder` skips padding that ends each row, and gives zeros there.

    Under tracing it would compute those places instead.
    """

    @functools.wraps(forward)
    def traced(
        self: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not _would_skip(self, src):
            return forward(self, src, mask, src_key_padding_mask, is_causal)
        padding = src_key_padding_mask.bool()
        at_ends = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
        if getattr(self, "mask_check", True):
            skipped = padding & (padding == at_ends).all()
        else:  # Torch then only counts each row's padding
            padding = skipped = at_ends
        src = src.masked_fill(skipped[..., None], 0)
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=padding)
        src = src.masked_fill(skipped[..., None], 0)
        return src if self.norm is None else self.norm(src)

    return traced


def _would_skip(encoder: nn.TransformerEncoder, source: Tensor) -> bool:
    suits = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    return suits and _allows_fast_path(source)


def _allows_fast_path(source: Tensor) -> bool:
    allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    return isinstance(source, FakeTensor) and source.dim() == 3 and allowed


def reading_masks_as_bools(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On its fast path, `nn.TransformerEncoderLayer` masks wherever a mask is not zero.

    Under tracing it would add a mask of floats instead.
    """

    @functools.wraps(forward)
    def traced(
        self: nn.TransformerEncoderLayer,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = [src_mask, src_key_padding_mask]
        if _allows_fast_path(src) and _has_fast_path(self):
            masks = [None if each is None else each.bool() for each in masks]
        return forward(self, src, *masks, is_causal)

    return traced


def _has_fast_path(layer: nn.TransformerEncoderLayer) -> bool:
    attention = layer.self_attn
    packed = getattr(attention, "in_proj_bias", None) is not None and attention._qkv_same_embed_dim
    even = packed and attention.batch_first and attention.num_heads % 2 == 0
    usual = even and layer.activation_relu_or_gelu and layer.norm1.eps == layer.norm2.eps
    return bool(usual) and not layer.training


def trusting_the_hint(detect: Callable[..., bool]) -> Callable[..., bool]:
    """Reading a mask to see if it is causal only picks a kernel, so the mask is applied instead."""

    @functools.wraps(detect)
    def traced(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True if isinstance(mask, FakeTensor) else detect(mask, is_causal, size)

    return traced


def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """`aten::_native_multi_head_attention`, as TorchScript calls it."""
    _, heads, weight, bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = rest
    query, key, value = (
        F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    if mask is not None:  # whatever its dtype, any value but zero masks
        mask = ~(mask[:, None, None] if mask_type == 1 else mask).bool()
    weights = None
    if needs_weights:
        scores = query @ key.transpose(2, 3) * query.shape[3] ** -0.5
        weights = (scores if mask is None else torch.where(mask, scores, -torch.inf)).softmax(3)
        mixed, weights = weights @ value, weights.mean(1) if averages else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(source: Tensor, *rest: Any) -> Tensor:
    """`aten::_transformer_encoder_layer_fwd`, as TorchScript calls it."""
    attention, (gelu, norm_first, eps), (mask, mask_type) = rest[:6], rest[6:9], rest[17:]
    norms, up, down = (rest[9:11], rest[11:13]), rest[13:15], rest[15:17]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, shift) in zip((attend, feed_forward), norms):
        norm = functools.partial(
            F.layer_norm, normalized_shape=gain.shape, weight=gain, bias=shift, eps=eps
        )
        source = source + block(norm(source)) if norm_first else norm(source + block(source))
    return source
