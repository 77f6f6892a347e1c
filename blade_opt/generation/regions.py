"""The modules that `optimize` is given. Each runs the transformers model's own `forward`.

The decoder gets its attention through transformers' attention interface, so its layers, norms
and head are never written out here.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from blade_opt.generation import attention
from blade_opt.generation.families import view_of
from blade_opt.generation.norm import FP16_LIMIT
from blade_opt.generation.spec import Spec

_INTERFACE = "blade_opt"
_SKIPPED_SEARCH = torch.empty(0, dtype=torch.bool, device="cpu")


@dataclass
class _Frame:
    """What one decoder call hands to the layers inside transformers' `forward`."""

    position: Tensor
    attend_self: Callable[..., Tensor]
    attend_prompt: Callable[..., Tensor]


_frame: ContextVar[_Frame] = ContextVar("frame")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **more: Any
) -> tuple[Tensor, None]:
    frame = _frame.get()
    if module.is_causal:
        bias = more.get("position_bias")
        return frame.attend_self(module.layer_idx, query, key, value, scaling, bias), None
    # The key and value come from a stand-in for the encoder's output, and capture drops them.
    return frame.attend_prompt(module.layer_idx, query, scaling), None


AttentionInterface.register(_INTERFACE, _attend)


class _AlwaysClamp(TorchFunctionMode):
    """In fp16, transformers searches each layer's output for infinities, and then clamps it.

    The search costs a pass over the tensor, and in BART a host read. Clamping without it differs
    only for values within 1000 of the largest that fp16 holds.
    """

    def __init__(self, norms_clamp: bool = False) -> None:
        super().__init__()
        self._norms_clamp = norms_clamp

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._norms_clamp and func is torch.clamp and (kwargs or {}).get("max") == FP16_LIMIT:
            return args[0]
        if func in (torch.isinf, torch.isfinite):
            return _SKIPPED_SEARCH
        if args and args[0] is _SKIPPED_SEARCH:
            if func is torch.where:  # T5: where(isinf(x).any(), lower limit, higher limit)
                return args[1]
            return False if func is Tensor.all else _SKIPPED_SEARCH  # BART: isfinite(x).all()
        return func(*args, **(kwargs or {}))


class _Region(nn.Module):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Region":
        """It holds a private snapshot already, so `optimize` need not copy the weights again."""
        return self


class Encoder(_Region):
    """From prompts to each cross-attention's keys and values: [batch, heads, length, size]."""

    def __init__(self, model: Any, spec: Spec) -> None:
        super().__init__()
        family = view_of(model, "sdpa")
        family.prepare_encoder()
        self.encoder, self.spec = family.model.get_encoder(), spec
        self.projections = nn.ModuleList(family.prompt_projections())

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        with _AlwaysClamp():
            hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        heads = (self.spec.heads, self.spec.head_size)
        return [
            project(hidden).to(self.spec.dtype).unflatten(2, heads).transpose(1, 2).contiguous()
            for project in self.projections
        ]


class _Decoder(_Region):
    model: Any
    norms_clamp = False

    def decode(self, tokens: Tensor, frame: _Frame) -> Tensor:
        weight = self.model.get_input_embeddings().weight
        stand_in = weight[:1].expand(tokens.shape[0], 1, -1)
        entered = _frame.set(frame)
        try:
            with _AlwaysClamp(self.norms_clamp):
                return self.model(
                    decoder_input_ids=tokens, encoder_outputs=(stand_in,), use_cache=False
                )[0]
        finally:
            _frame.reset(entered)


class Step(_Decoder):
    """From one token per row to the next one's logits, and this token's entry for the cache."""

    by_distance: Tensor | None

    def __init__(self, model: Any, spec: Spec, kernels: bool) -> None:
        super().__init__()
        family = view_of(model, _INTERFACE)
        self.register_buffer("by_distance", family.prepare_step(lambda: _frame.get().position))
        self.model, self.spec, self.kernels = family.model, spec, kernels
        self.norms_clamp = kernels and family.cut_kernels()

    def forward(
        self,
        tokens: Tensor,
        position: Tensor,
        ancestry: Tensor,
        cache: Tensor,
        mask: Tensor,
        memory: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        torch._check(cache.shape[0] == ancestry.shape[2])  # so that every trace names it alike
        shape = (*tokens.shape, self.spec.heads, self.spec.head_size)
        entry: list[Tensor] = []
        if not self.kernels:
            cache_bias = attention.cache_bias(position, ancestry, self.by_distance)
            prompt_bias = attention.blocked(mask)[:, None, None]

        def attend_self(
            layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, _: Any
        ) -> Tensor:
            query, key, value = (each.reshape(shape) for each in (q, k, v))
            entry.extend((key, value))
            if self.kernels:
                return attention.attend_cache_op(
                    query, key, value, cache, layer, position, ancestry, self.by_distance, scale
                )
            return attention.attend_cache(query, key, value, cache, layer, cache_bias, scale)

        def attend_prompt(layer: int, q: Tensor, scale: float) -> Tensor:
            keys, values = memory[2 * layer : 2 * layer + 2]
            if self.kernels:
                return attention.attend_prompt_op(q.reshape(shape), keys, values, mask, scale)
            return attention.attend(q.reshape(shape), keys, values, prompt_bias, scale)

        logits = self.decode(tokens.reshape(-1, 1), _Frame(position, attend_self, attend_prompt))
        return logits[:, 0], torch.stack(entry).to(cache.dtype)


class Prefix(_Decoder):
    """The step for `use_cache=False`: from all tokens so far to the logits after `position`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        family = view_of(model, _INTERFACE)
        family.prepare_prefix()
        self.model = family.model
        self.model.lm_head = _HeadAtPosition(self.model.lm_head)

    def forward(
        self, history: Tensor, position: Tensor, mask: Tensor, memory: list[Tensor]
    ) -> Tensor:
        batch, width, length = history.shape
        times = torch.arange(length, device=history.device)
        causal = attention.blocked(times[:, None] >= times)
        prompt_bias = attention.blocked(mask)[:, None, None]

        def attend_self(_: int, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Any) -> Tensor:
            added = causal if bias is None else causal + bias
            return attention.attend(q.transpose(1, 2), k, v, added, scale)

        def attend_prompt(layer: int, q: Tensor, scale: float) -> Tensor:
            keys, values = memory[2 * layer : 2 * layer + 2]
            query = q.to(keys.dtype).transpose(1, 2).reshape(batch, width * length, *q.shape[1::2])
            return attention.attend(query, keys, values, prompt_bias, scale).to(q.dtype)

        frame = _Frame(position, attend_self, attend_prompt)
        return self.decode(history.flatten(0, 1), frame)[:, 0]


class _HeadAtPosition(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, hidden: Tensor) -> Tensor:
        index = _frame.get().position.reshape(-1, 1, 1).expand(-1, 1, hidden.shape[2])
        return self.head(hidden.gather(1, index))
