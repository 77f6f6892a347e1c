"""Checking a call's prompts before a bad id can reach a kernel."""

from typing import Any

import torch

from blade_opt.errors import BladeError
from blade_opt.generation.spec import Spec


def checked_prompts(ids: Any, mask: Any, spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and their mask as booleans."""
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
        raise BladeError(
            f"input_ids must be a tensor of shape [batch, length], not {_describe(ids)}. "
            'Call the tokenizer with return_tensors="pt".'
        )
    if ids.numel() == 0:
        raise BladeError(f"The prompt is empty: input_ids has shape {list(ids.shape)}.")
    if ids.dtype not in (torch.int32, torch.int64):
        raise BladeError(f"input_ids must hold int64 or int32 token ids, not {ids.dtype}.")
    if spec.positions is not None and ids.shape[1] > spec.positions:
        raise BladeError(
            f"The prompt has {ids.shape[1]} tokens, but the model has only {spec.positions} "
            "positions. Call the tokenizer with truncation=True."
        )
    if mask is None:
        mask = torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
        raise BladeError(
            f"attention_mask must have the shape of input_ids, {list(ids.shape)}, "
            f"not {_describe(mask)}."
        )
    mask = mask.to(ids.device, torch.bool)
    lowest, highest, filled = torch.stack([*ids.aminmax(), mask.any(1).all()]).tolist()
    if lowest < 0 or highest >= spec.vocabulary:
        raise BladeError(
            f"input_ids holds {lowest if lowest < 0 else highest}, which is outside "
            f"the vocabulary of {spec.vocabulary} tokens."
        )
    if not filled:
        raise BladeError("A prompt is empty: its attention_mask is all zeros.")
    return ids, mask


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"one of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
