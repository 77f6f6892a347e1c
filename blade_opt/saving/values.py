"""Python values as JSON. Whatever JSON lacks becomes an object with one key, its tag."""

import dataclasses
import enum
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from blade_opt import plan
from blade_opt.calls import Kind
from blade_opt.ir.guards import Guard
from blade_opt.ir.nodes import origin
from blade_opt.ir.sizes import Range
from blade_opt.saving import names
from blade_opt.saving.archive import Reader, SavedFileError
from blade_opt.saving.tensors import StorageTable, read_storage, view_of
from blade_opt.structure import _Opaque

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Kind, Guard, Range, *vars(plan).values())
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Encoder:
    """`add_blob` stores bytes and returns their place. The reader must have `given` as well."""

    def __init__(self, add_blob: Callable[[Any], Any], given: Sequence[torch.Tensor] = ()) -> None:
        self._add_blob = add_blob
        self.storages = StorageTable(add_blob, given)
        self._positions: dict[fx.Node, int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, list):
            return list(map(self.encode, value))
        tag, content = self._tagged(value)
        return {tag: content}

    def _tagged(self, value: Any) -> tuple[str, Any]:
        match value:
            case fx.Node():
                return "node", self._positions[value]
            case tuple():
                return "tuple", self.encode(list(value))
            case dict():
                return "dict", self.encode(list(map(list, value.items())))
            case torch.Tensor():
                return "tensor", self.storages.view(value)
            case bytes():
                return "bytes", self._add_blob(value)
            case fx.Graph():
                return "graph", self._graph(value)
            case enum.Enum():
                return "member", [self.encode(type(value)), value.name]
            case float():
                return "float", str(value)
            case complex():
                return "complex", str(value)
            case slice():
                return "slice", self.encode([value.start, value.stop, value.step])
            case types.EllipsisType():
                return "ellipsis", None
            case _Opaque():  # nothing in it is ever compared
                return "opaque", None
            case torch.device():
                return "device", str(value)
            case type() | types.BuiltinFunctionType():
                return "class", names.describe_class(value)
        if isinstance(value, _TORCH_CONSTANTS):
            return "torch", str(value).removeprefix("torch.")
        if _RECORDS.get(name := type(value).__name__) is type(value):
            fields = {
                f.name: self.encode(getattr(value, f.name)) for f in dataclasses.fields(value)
            }
            return "record", [name, fields]
        raise SavedFileError(f"it holds a {type(value).__name__}, which a saved file cannot")

    def _graph(self, graph: fx.Graph) -> list[Any]:
        rows: list[Any] = []
        for position, node in enumerate(graph.nodes):
            self._positions[node] = position
            if node.op == "placeholder":
                rows.append(["input"])
            elif node.op == "get_attr":
                role = "state" if node.meta.get("state") else "weight"
                rows.append([role, self.encode(node.meta["tensor"])])
            elif node.op == "output":
                rows.append(["output", self.encode(node.args[0])])
            else:
                keywords = {key: self.encode(given) for key, given in node.kwargs.items()}
                given = self.encode(list(node.args))
                where = [node.meta.get("op"), origin(node).source, origin(node).module]
                rows.append(["call", names.target_name(node.target), given, keywords, where])
        return rows


class Decoder:
    """`moves` says where what was on a device goes. `stand_ins` collects the classes not found."""

    def __init__(
        self,
        reader: Reader,
        moves: dict[str, torch.device],
        given: Sequence[torch.Tensor] = (),
    ) -> None:
        self._reader, self._moves = reader, moves
        self._storages = {index: tensor.untyped_storage() for index, tensor in enumerate(given)}
        self._nodes: list[fx.Node] = []
        self.stand_ins: dict[str, Any] = {}

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self.decode, data))
        if not isinstance(data, dict):
            return data
        [(tag, content)] = data.items()
        match tag:
            case "node":
                return self._nodes[content]
            case "tuple":
                return tuple(self.decode(content))
            case "dict":
                return dict(self.decode(content))
            case "tensor":
                index, dtype, *geometry = content
                return view_of(self._storage(index), _torch_constant(dtype), *geometry)
            case "bytes":
                return bytes(self._reader.blob(content))
            case "graph":
                return self._graph(content)
            case "member":
                return self.decode(content[0])[content[1]]
            case "float":
                return float(content)
            case "complex":
                return complex(content)
            case "slice":
                return slice(*self.decode(content))
            case "ellipsis":
                return ...
            case "opaque":
                return _Opaque(None)
            case "device":
                return self._device(content)
            case "class":
                return self._class(content)
            case "torch":
                return _torch_constant(content)
            case "record":
                return self._record(*content)
        raise SavedFileError(f"it holds a {tag!r}, which this blade_opt does not know")

    def _device(self, name: str) -> torch.device:
        return self._moves.get(name) or torch.device(name)

    def _storage(self, index: int) -> torch.UntypedStorage:
        if index not in self._storages:
            place, device = self._reader.manifest["storages"][index]
            self._storages[index] = read_storage(self._reader, place, self._device(device))
        return self._storages[index]

    def _class(self, described: dict[str, Any]) -> Any:
        name = f"{described['module']}.{described['name']}"
        found = self.stand_ins.get(name) or names.find_class(described)
        if found is None:
            found = self.stand_ins[name] = names.stand_in(described)
        return found

    def _record(self, name: str, fields: dict[str, Any]) -> Any:
        record = _RECORDS[name](**{key: self.decode(each) for key, each in fields.items()})
        for condition in record.conditions if isinstance(record, Guard) else ():
            names.check_condition(condition)
        return record

    def _graph(self, rows: list[Any]) -> fx.Graph:
        """A graph becomes Python source, so no name in it comes from the file."""
        graph, self._nodes = fx.Graph(), []
        for position, (role, *rest) in enumerate(rows):
            if role == "input":
                node = graph.placeholder(f"input_{position}")
            elif role == "output":
                node = graph.output(self.decode(rest[0]))
            elif role == "call":
                target, given, keywords, (op, source, module) = rest
                if not all(key.isidentifier() for key in keywords):
                    raise SavedFileError("it is damaged: a call has a keyword that is not a name")
                keywords = {key: self.decode(each) for key, each in keywords.items()}
                node = graph.call_function(
                    names.find_target(target), tuple(self.decode(given)), keywords
                )
                node.meta["origin"] = plan.Origin(source, (module,) if module else ())
                node.meta.update({"op": op} if op else {})
            else:
                node = graph.create_node("get_attr", f"held_{position}")
                node.meta.update(tensor=self.decode(rest[0]), state=role == "state")
            self._nodes.append(node)
        return graph


def _torch_constant(name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, _TORCH_CONSTANTS):
        raise SavedFileError(f"it needs torch.{name}, which this Torch lacks")
    return found
