"""Tensors as views of storages, so that what shared memory when saved shares it when loaded."""

from collections.abc import Sequence
from typing import Any

import torch

from blade_opt.saving.archive import Reader, SavedFileError, digest
from blade_opt.shape_infer.watching import storage_key


def storage_bytes(tensor: torch.Tensor) -> Any:
    """All of the tensor's storage, on the host."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return whole.set_(tensor.untyped_storage()).cpu().numpy().data


def content_digest(tensor: torch.Tensor) -> str:
    """Of the values alone, whatever their layout."""
    dense = tensor.detach().to_dense() if tensor.layout != torch.strided else tensor.detach()
    return digest(storage_bytes(dense.clone(memory_format=torch.contiguous_format)))


class StorageTable:
    """Numbers storages as they are met. Those of `given` come first, and are not written."""

    def __init__(self, add_blob: Any, given: Sequence[torch.Tensor] = ()) -> None:
        self.entries: list[Any] = [None] * len(given)
        self._add_blob = add_blob
        # Each tensor is kept, or another storage could take its key.
        self._known = {storage_key(tensor): (i, tensor) for i, tensor in enumerate(given)}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._known

    def view(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise SavedFileError("it holds a sparse, quantized or meta tensor")
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor not in self:
            self._known[storage_key(tensor)] = len(self.entries), tensor
            self.entries.append([self._add_blob(storage_bytes(tensor)), str(tensor.device)])
        index, dtype = self._known[storage_key(tensor)][0], str(tensor.dtype).removeprefix("torch.")
        return [index, dtype, tensor.storage_offset(), list(tensor.shape), list(tensor.stride())]


def read_storage(reader: Reader, place: list[int], device: torch.device) -> torch.UntypedStorage:
    data = reader.blob(place)
    raw = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    return raw.to(device, copy=True).untyped_storage()  # a copy is aligned as kernels expect


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: list[int],
    strides: list[int],
) -> torch.Tensor:
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    fits = 0 in shape or (last + 1) * dtype.itemsize <= storage.nbytes()
    if min([offset, *shape, *strides]) < 0 or not fits:
        raise SavedFileError("it is damaged: a tensor is larger than its data")
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
