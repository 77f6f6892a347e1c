"""Splitting nested values into a hashable structure and leaves, and joining them again.

Leaves are what may change from call to call on the same graph: tensors and ints from zero up.
Everything else is part of the structure. This runs on every call, so it avoids Torch's pytree,
which is several times slower and takes unregistered classes for leaves.
"""

import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

Leaf = Any  # a tensor, or an int
Structure = tuple[Any, ...]  # (kind, type, details, children), or (kind, type, value)

LEAF: Structure = ("leaf",)
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.layout}
_LITERALS |= {torch.memory_format, type(Ellipsis)}
_BY_IDENTITY = (enum.Enum, type, types.BuiltinFunctionType)


@dataclass(frozen=True)
class _Opaque:
    """Holds a value that cannot be taken apart, so one of them cannot be told from another."""

    value: Any = field(compare=False)


def flatten(value: Any, leaves: list[Leaf], within: tuple[int, ...] = ()) -> Structure:
    """The structure of `value`, whose leaves go to `leaves`. `within` names enclosing objects."""
    kind = type(value)
    if (kind in _TENSORS and not value.is_nested) or (kind is int and value >= 0):
        leaves.append(value)
        return LEAF
    if kind is tuple or kind is list:
        return ("sequence", kind, None, _children(value, leaves, within))
    if kind is dict or (kind is OrderedDict and not vars(value)):
        return ("mapping", kind, tuple(value), _children(value.values(), leaves, within))
    if kind in _LITERALS or isinstance(value, _BY_IDENTITY):
        return ("literal", kind, value)
    if kind is float or kind is complex or isinstance(value, np.number):
        return ("number", kind, str(value))  # as text, NaN equals itself and -0.0 is not 0.0
    if isinstance(value, _TRACED):
        leaves.append(value)
        return LEAF
    if kind is torch.Size or (isinstance(value, tuple) and hasattr(kind, "__match_args__")):
        return ("sequence", kind, None, _children(value, leaves, within))
    return _flatten_object(value, leaves, within)


def _children(
    values: Iterable[Any], leaves: list[Leaf], within: tuple[int, ...]
) -> tuple[Structure, ...]:
    return tuple([flatten(value, leaves, within) for value in values])


def _flatten_object(value: Any, leaves: list[Leaf], within: tuple[int, ...]) -> Structure:
    kind, inside = type(value), (*within, id(value))
    if id(value) in within or len(within) > 8:
        return ("opaque", kind, _Opaque(value))
    if isinstance(value, dict) and not isinstance(value, defaultdict):
        # transformers' outputs hold each tensor twice, as an item and as an attribute.
        attributes = getattr(value, "__dict__", {})
        twins = tuple(key for key in attributes if key in value and attributes[key] is value[key])
        own = {key: item for key, item in attributes.items() if key not in twins}
        return ("dict", kind, twins, _children((dict(value), own), leaves, inside))
    if _is_plain_object(value):
        return ("object", kind, None, _children((vars(value),), leaves, inside))
    return ("opaque", kind, _Opaque(value))


def opaque_type(structure: Structure) -> type | None:
    """The type of a value in the structure that could not be taken apart, if there is one."""
    if structure[0] == "opaque":
        return structure[1]
    children = structure[3] if len(structure) == 4 else ()
    return next(filter(None, map(opaque_type, children)), None)


def _is_plain_object(value: Any) -> bool:
    """Whether `__dict__` is all that the object holds."""
    kind = type(value)
    if isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind is types.SimpleNamespace or (kind.__new__ is object.__new__ and not slots)


def unflatten(structure: Structure, leaves: Iterator[Leaf]) -> Any:
    """The value that `flatten` took apart, around the next leaves."""
    if structure == LEAF:
        return next(leaves)
    if structure[0] == "literal":
        return structure[2]
    if structure[0] == "opaque":
        return structure[2].value
    if structure[0] == "number":
        return structure[1](structure[2])
    form, kind, details, children = structure
    items = [unflatten(child, leaves) for child in children]
    if form == "sequence":
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if form == "mapping":
        return kind(zip(details, items))
    value = kind.__new__(kind)
    if form == "dict":
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        for key, item in items[0].items():
            base.__setitem__(value, key, item)
        items[1].update({key: items[0][key] for key in details})
    if items[-1]:
        vars(value).update(items[-1])
    return value


def leaf_names(structure: Structure, prefix: str = "") -> list[str]:
    """The dotted path of each leaf, such as `batch.image` or `features.0`."""
    if structure == LEAF:
        return [prefix]
    if len(structure) == 3:
        return []
    form, kind, details, children = structure
    if form in ("dict", "object"):
        # A UserDict, such as a tokenizer's output, keeps its items under `data`.
        hidden = f"{prefix}.data" if issubclass(kind, Mapping) and form == "object" else None
        names = [name for child in children for name in leaf_names(child, prefix)]
        return [prefix + name.removeprefix(hidden) for name in names] if hidden else names
    keys = details if form == "mapping" else getattr(kind, "_fields", range(len(children)))
    return [
        name
        for key, child in zip(keys, children)
        for name in leaf_names(child, f"{prefix}.{key}" if prefix else str(key))
    ]


def split(value: Any) -> tuple[Structure, list[Leaf]]:
    """The structure and the leaves of `value`."""
    leaves: list[Leaf] = []
    return flatten(value, leaves), leaves
