"""Telling, on every call, whether a module's weights are still those that the engines hold.

A tensor's version misses writes through `.data`, and reading all weights costs as much as a small
call. So each storage is marked copy-on-write, with no second owner: Torch removes the mark, without
copying, when anything asks for write access. Only a weight that lost its mark is read.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_marking = threading.Lock()
# Graphs may share a weight. A new token tells the others that the mark was lost in between.
_tokens: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def _stamp(weight: torch.Tensor) -> Any:
    """Equal only while the weight's values cannot have changed. None if that cannot be told."""
    storage = weight.untyped_storage()
    if torch._C._is_cow_tensor(weight) and (token := _tokens.get(storage)):
        return token, weight.storage_offset()
    if not storage.resizable():  # NumPy or a mapped file can write to it behind Torch's back
        return None
    with _marking:
        try:
            torch._lazy_clone(weight.detach())
        except RuntimeError:  # shared memory, or another allocator's
            return None
        _tokens[storage] = token = object()
    return token, weight.storage_offset()


class Snapshot:
    """Copies of weights, to compare the live ones with."""

    def __init__(self, copies: Sequence[torch.Tensor]) -> None:
        self._copies = copies
        self._stamps: list[Any] = [None] * len(copies)

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        for index, weight in enumerate(weights):
            if (stamp := _stamp(weight)) is None or stamp != self._stamps[index]:
                if not _same_values(weight, self._copies[index]):
                    return False
                self._stamps[index] = _stamp(weight)  # reading may have removed the mark
        return True


def _same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    if torch.equal(one, other):
        return True
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
