"""Tracing `x[:, :n].contiguous()` for all sizes, even those at which nothing is cropped.

Torch guards on a crop leaving gaps in memory, since without them `contiguous` makes no copy. Only a
write, or code that reads strides, can tell, so only they get that guard.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import _extract_tensor_metadata

from blade_opt.ir.nodes import arguments, may_alias, tensors_in, value, written_arguments
from blade_opt.shape_infer.watching import storage_key

guard_layout = _extract_tensor_metadata  # the tracer's summary of a value, which nothing here reads


def is_crop(given: Any, mode: object) -> bool:
    """Whether it is a tensor of this fake mode, with gaps at the traced sizes."""
    if getattr(given, "fake_mode", False) is not mode or given.layout != torch.strided:
        return False
    sizes, strides = (list(map(_hint, each)) for each in (given.shape, given.stride()))
    if None in (*sizes, *strides):
        return False
    return math.prod(sizes) <= sum((size - 1) * step for size, step in zip(sizes, strides))


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def skipping_crops(mode: object, guard: Callable[..., Any]) -> Callable[..., Any]:
    return lambda given: None if is_crop(given, mode) else guard(given)


def guard_crops_that_matter(graph: fx.Graph, reads_strides: bool) -> None:
    targets = [arguments(node)[name] for node in graph.nodes for name in written_arguments(node)]
    written = _storages(targets)
    for node in reversed(graph.nodes):  # at other sizes, a written copy could be a view
        if may_alias(node) and written & _storages(node):
            written |= _storages(node.args[0])
    for tensor in tensors_in(value(list(graph.nodes))):
        if reads_strides or storage_key(tensor) in written:
            guard_layout(tensor)


def _storages(nodes: Any) -> set[int]:
    return set(map(storage_key, tensors_in(value(nodes))))
