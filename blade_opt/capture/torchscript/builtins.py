"""TorchScript's work on sizes, scalars and containers, in Python that also takes symbolic sizes."""

import copy
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# TorchScript passes these as their index in the C++ enums.
DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32),
    *(torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8),
    *(torch.quint8, torch.qint32, torch.bfloat16),
]
ENUMS: dict[str, list[Any]] = {
    "ScalarType": DTYPES,
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [
        *(torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    ],
}


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*given: Any) -> Any:
        first, *rest = given[0] if len(given) == 1 else given
        for each in rest:
            first = pick(first, each)
        return first

    return extreme


def _format(text: str, *given: Any) -> str:
    if not all(type(each) in (int, str) for each in given):  # Python would spell it otherwise
        raise NotImplementedError("aten::format is for the TorchScript interpreter")
    first, *rest = text.split("{}")
    return first + "".join(f"{each}{after}" for each, after in zip(given, rest, strict=True))


def _tensor(data: Any, dtype: int | None, device: Any, requires_grad: bool) -> torch.Tensor:
    if not all(type(each) in (bool, int, float) for each in tree_leaves(data)):  # would fix a size
        raise NotImplementedError("aten::tensor of a size is for the TorchScript interpreter")
    kind = None if dtype is None else DTYPES[dtype]
    return torch.tensor(data, dtype=kind, device=device, requires_grad=requires_grad)


# These read a tensor's metadata, never its data.
ON_TENSORS: dict[str, Callable[..., Any]] = {
    "aten::size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.shape[dim],
    "aten::dim": torch.Tensor.dim,
    "aten::numel": lambda tensor: tensor.numel(),
    "aten::len": lambda tensor: tensor.shape[0],
    "aten::is_floating_point": torch.is_floating_point,
    "prim::shape": lambda tensor: list(tensor.shape),
    "prim::dtype": lambda tensor: DTYPES.index(tensor.dtype),
    "prim::layout": lambda tensor: ENUMS["Layout"].index(tensor.layout),
    "prim::device": operator.attrgetter("device"),
    "prim::is_cuda": operator.attrgetter("is_cuda"),
    "prim::is_cpu": operator.attrgetter("is_cpu"),
    "prim::requires_grad": operator.attrgetter("requires_grad"),
    "prim::is_nested": operator.attrgetter("is_nested"),
    "prim::is_quantized": operator.attrgetter("is_quantized"),
}

# These only move values around, so tensors may be among them.
ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda given: given,
    "prim::Uninitialized": lambda: None,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": operator.setitem,
    "aten::len": len,
    "aten::list": list,
    "aten::tensor": _tensor,
    "aten::copy": copy.copy,
    "aten::append": _append,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::add": operator.add,
}
UNPACKING = ("prim::ListUnpack", "prim::TupleUnpack")
MUTATING = ("aten::_set_item", "aten::append", "aten::extend", "aten::insert")

ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "aten::div": operator.truediv,
    "aten::floordiv": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "aten::sqrt": lambda number: torch.sym_float(number) ** 0.5,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::Bool": bool,
    "aten::__not__": operator.not_,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__contains__": operator.contains,
    "aten::__range_length": lambda start, end, step: len(range(start, end, step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::format": _format,
    "aten::sum": sum,
    "aten::all": all,
    "aten::any": any,
    "prim::type": operator.attrgetter("type"),
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::is_autocast_enabled": torch.is_autocast_enabled,
    "prim::max": _extreme(torch.sym_max),
    "prim::min": _extreme(torch.sym_min),
}

# A traced module computes sizes as 0-dim tensors. Keeping them as numbers keeps them symbolic.
ON_TRACED_SIZES: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + alpha * b,
    "aten::sub": lambda a, b, alpha=1: a - alpha * b,
    "aten::rsub": lambda a, b, alpha=1: b - alpha * a,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::div.floor": lambda a, b, mode: a // b,
    "aten::div.trunc": lambda a, b, mode: a // b if a * b >= 0 else -(-a // b),
}
SIZE_READERS = ("aten::Int", "aten::ScalarImplicit", "aten::IntImplicit")
