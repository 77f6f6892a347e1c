"""What Torch's attention adds for a False in a mask, which decides a fully masked row."""

import math
from functools import cache

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import functional as F

from blade_opt.ir.nodes import arguments, value
from blade_opt.ir.sizes import sizes_of

_ANY_WIDTH = 8


def masked_score(attention: fx.Node) -> float:
    """It depends on the kernel that Torch picks, so a call like this one is tried."""
    given = arguments(attention)
    query, key = value([given["query"], given["key"]])
    width, shared = sizes_of(query)[-1], sizes_of(query)[-3:-2] != sizes_of(key)[-3:-2]
    like = (int(width) if width.is_Integer else _ANY_WIDTH, shared, given["enable_gqa"])
    return (
        torch.finfo(torch.float16).min
        if _stays_finite(query.device, query.dtype, *like)
        else -math.inf
    )


@cache
def _stays_finite(
    device: torch.device, dtype: torch.dtype, width: int, shared: bool, grouped: bool
) -> bool:
    with unset_fake_temporarily():
        query = torch.ones(1, 2, 16, width, dtype=dtype, device=device)
        key, nothing = (
            query[:, :1] if shared else query,
            query.new_zeros(1, 1, 16, 16, dtype=torch.bool),
        )
        return bool(
            F.scaled_dot_product_attention(query, key, key, nothing, enable_gqa=grouped).any()
        )
