"""Serving an optimized module: each leaf of a call is an input, each of its result an output."""

import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from blade_opt.calls import Call
from blade_opt.capture.signature import forward_signature
from blade_opt.errors import BladeError, summarize
from blade_opt.ir.sizes import hull
from blade_opt.runtime.module import session_of
from blade_opt.serving.interface import Interface, Port, Service, Tensors, wire_dtype
from blade_opt.serving.lookups import table_sizes
from blade_opt.structure import LEAF, Structure, leaf_names, opaque_type, split, unflatten


def signature_for(fast: Any) -> inspect.Signature:
    return forward_signature(fast if isinstance(fast, torch.jit.ScriptModule) else fast.module)


class ModuleService(Service):
    """Serves calls of one kind, by its position among those of the samples.

    `example` holds the leaves of a real call. Without it, warming up uses zeros.
    """

    def __init__(self, fast: Any, kind: int, batching: bool, example: list[Any] | None) -> None:
        self._fast, self._batching = fast, batching
        self._kind, ranges = list(session_of(fast).ranges.items())[kind]
        if foreign := opaque_type(self._kind.structure):
            raise BladeError(f"The module takes a {foreign.__name__}, which no client can send.")
        self._range = hull([corner for each in ranges for corner in (each.min, each.max)])
        self._names, self._signature = leaf_names(self._kind.structure), signature_for(fast)
        self._example = example or [
            shape[0] if leaf is None else torch.zeros(shape, dtype=leaf[0])
            for leaf, shape in zip(self._kind.leaves, (*ranges[0].opt, ranges[0].min)[0])
        ]
        variants = [v for v in getattr(fast.forward, "variants", ()) if v.kind == self._kind]
        self._tables = table_sizes(variants[0]) if len(variants) == 1 else {}

    def warm_up(self) -> Interface:
        inputs = list(
            map(self._port, self._names, self._kind.leaves, self._range.min, self._range.max)
        )
        tensors = [leaf for leaf in self._example if not isinstance(leaf, int)]
        rows = len(tensors[0]) if self._batching else 0
        try:
            results = self._call(self._example)
        except Exception as error:  # the model's own, of any class
            raise BladeError(
                f"The warm-up call failed: {summarize(error)}. Pass a real one as sample_inputs."
            ) from error
        outputs = [
            Port(name, tensor.dtype, [-1] * (tensor.dim() - self._batching))
            for name, tensor in self._to_wire(results, rows).items()
        ]
        if not inputs or not outputs:
            raise BladeError("Triton serves only a module that takes and returns tensors.")
        highs = [high[0] for leaf, high in zip(self._kind.leaves, self._range.max) if leaf]
        return Interface(inputs, outputs, min(highs) if self._batching else 0)

    def _port(self, name: str, leaf: Any, low: Any, high: Any) -> Port:
        """Triton has no tensors of rank 0, so a scalar, or one for each row, has the size 1."""
        if leaf is None:
            return Port(name, torch.int64, [1])
        if self._batching and not low:
            raise BladeError(f"Cannot batch requests: the input {name!r} has no rows.")
        dims = [size if size == most else -1 for size, most in zip(low, high)]
        dims = dims[self._batching :] or [1]
        # Triton would end a batch at each change of size. `admit` sorts the sizes instead.
        return Port(name, wire_dtype(leaf[0]), dims, ragged=self._batching and -1 in dims)

    def admit(self, request: Tensors) -> Hashable:
        key = []
        for index, (name, leaf) in enumerate(zip(self._names, self._kind.leaves)):
            tensor, rows = request[name], self._tables.get(index)
            if rows is not None and ((tensor < 0) | (tensor >= rows)).any():
                raise BladeError(f"{name} must hold indices from 0 to {rows - 1}.")
            if leaf is None and tensor.unique().numel() != 1:
                raise BladeError(f"{name} must be the same number in every row.")
            key.append(tensor.shape[1:] if leaf else int(tensor.flatten()[0]))
        return tuple(key) if self._batching else id(request)

    def run(self, requests: list[Tensors]) -> list[Tensors]:
        leaves: list[Any] = []
        for name, leaf in zip(self._names, self._kind.leaves):
            joined = torch.cat([request[name] for request in requests])
            if leaf is None:
                leaves.append(int(joined.flatten()[0]))
            else:
                leaves.append(joined.squeeze(-1) if joined.dim() > leaf[1] else joined)
        if not self._batching:
            return [self._to_wire(self._call(leaves), 0)]
        counts = [len(request[self._names[0]]) for request in requests]
        results = self._to_wire(self._call(leaves), sum(counts))
        parts = zip(*(tensor.split(counts) for tensor in results.values()))
        return [dict(zip(results, each)) for each in parts]

    @torch.no_grad()
    def _call(self, leaves: list[Any]) -> Tensors:
        placed = [
            given if leaf is None else given.to(leaf[2], leaf[0], copy=True)
            for given, leaf in zip(leaves, self._kind.leaves)
        ]
        call = Call(self._signature, self._kind.structure, tuple(placed), self._kind.autocast)
        structure, results = split(call.apply(self._fast))
        found: list[Any] = []
        names = leaf_names(_with_numbers(structure, iter(results), found))
        return {
            _output_name(path): torch.as_tensor(
                each, dtype=torch.float64 if type(each) is float else None
            )
            for path, each in zip(names, found)
        }

    def _to_wire(self, results: Tensors, rows: int) -> Tensors:
        sent = {}
        for name, tensor in results.items():
            if self._batching and tensor.shape[:1] != (rows,):
                raise BladeError(
                    f"Cannot batch requests: for {rows} rows, the output {name!r} "
                    f"has the shape {list(tensor.shape)}."
                )
            tensor = tensor.to("cpu", wire_dtype(tensor.dtype))
            sent[name] = tensor if tensor.dim() > self._batching else tensor.unsqueeze(-1)
        return sent


def _with_numbers(structure: Structure, leaves: Iterator[Any], found: list[Any]) -> Structure:
    """The structure with each number and flag as a leaf too, since clients need those as well."""
    if len(structure) == 4:
        return (*structure[:3], tuple(_with_numbers(c, leaves, found) for c in structure[3]))
    if structure == LEAF or structure[0] == "number" or structure[1] in (bool, int):
        found.append(unflatten(structure, leaves))
        return LEAF
    return structure


def _output_name(path: str) -> str:
    if not path:
        return "output"
    return f"output_{path}" if path[0].isdigit() else path
