"""The arguments of one `generate` call, checked before a bad id can reach a kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blade_opt.errors import BladeError
from blade_opt.generation.settings import merge
from blade_opt.generation.spec import Spec
from blade_opt.runtime.session import Miss


@dataclass
class Request:
    ids: Tensor
    mask: Tensor
    options: dict[str, Any]
    streamer: Any

    @classmethod
    def of(
        cls, spec: Spec, inputs: Any = None, generation_config: Any = None, **given: Any
    ) -> "Request":
        """Raises BladeError for a bad prompt, and Miss if the prompt is not given as ids."""
        ids = given.pop("input_ids", None)
        if inputs is not None and ids is not None:
            raise BladeError("generate takes the prompt as inputs or as input_ids, not as both.")
        ids = inputs if ids is None else ids
        if ids is None:
            for name in ("inputs_embeds", "encoder_outputs"):
                if given.get(name) is not None:
                    raise Miss(f"generate was given {name}")
            raise BladeError("The prompt is empty: generate needs input_ids.")
        ids, mask = _checked_prompts(ids, given.pop("attention_mask", None), spec)
        streamer = given.pop("streamer", None)
        return cls(ids, mask, merge(spec.defaults, generation_config, given), streamer)


def _checked_prompts(ids: Any, mask: Any, spec: Spec) -> tuple[Tensor, Tensor]:
    """The ids, and their mask as booleans."""
    if not isinstance(ids, Tensor) or ids.dim() != 2:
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
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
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
    if isinstance(value, Tensor):
        return f"one of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
