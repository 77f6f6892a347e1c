"""A digest of a module's code, attributes and weights, for a key that needs no tracing."""

import hashlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from blade_opt.saving.tensors import content_digest

_PLAIN = (str, bytes, int, float, type(None), torch.dtype, torch.device, types.ModuleType)
# These only say where a model came from, or differ in each process.
_IGNORED = {"_name_or_path", "name_or_path", "_commit_hash", "_original_object_hash"}


def fingerprint(module: nn.Module) -> str:
    """What cannot be taken apart counts by its `repr`, where an address only costs a miss."""
    digest = hashlib.sha256()
    for part in _parts(module, {}):
        digest.update(f"{part}\0".encode(errors="replace"))
    return digest.hexdigest()


def _parts(value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__} {len(value)}"
        for each in value:
            yield from _parts(each, seen)
    elif id(value) in seen:
        yield f"again {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value  # kept, so that nothing else takes its id
        yield from _parts(_contents(value), seen)


def _contents(value: Any) -> Any:
    match value:
        case torch.Tensor():
            return value.dtype, value.shape, value.stride(), value.device, content_digest(value)
        case dict():
            return [item for item in value.items() if item[0] not in _IGNORED]
        case set() | frozenset():
            return sorted(map(repr, value))
        case types.CodeType():
            return value.co_code, value.co_consts, value.co_names
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, list(filter(callable, cells))
        case types.MethodType():
            return value.__func__, value.__self__
        case type():  # its name stands for the library's version, but `forward` is often patched
            return value.__module__, value.__qualname__, getattr(value, "forward", None)
    return (type(value), vars(value)) if hasattr(value, "__dict__") else repr(value)
