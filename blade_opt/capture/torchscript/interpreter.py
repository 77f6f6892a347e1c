"""Running TorchScript nodes in Python, so that `torch.export` can trace them like any function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from blade_opt.capture.torchscript import builtins
from blade_opt.capture.torchscript.jit import Block, Node, Value
from blade_opt.plan import Origin

aten = torch.ops.aten


@dataclass
class _TracedSize:
    number: Any


def tensor_op(node: Node) -> Any:
    """The `torch.ops` overload that the node calls, if it makes tensors."""
    if node.schema is None or not node.outputs or not all(v.holds_tensors for v in node.outputs):
        return None
    namespace, name = node.schema.name.split("::")
    overload = node.schema.overload_name
    if not torch._C._dispatch_has_kernel(".".join(filter(None, [node.schema.name, overload]))):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def builtin(node: Node) -> Callable[..., Any] | None:
    first = node.inputs[0].type if node.inputs else None
    if first == "Tensor" and node.kind in builtins.ON_TENSORS:
        return builtins.ON_TENSORS[node.kind]
    in_tensor_form = first == "Tensor" and node.schema is not None
    if node.kind in builtins.ON_CONTAINERS and (not in_tensor_form or "__is" in node.kind):
        return None if tensor_op(node) else builtins.ON_CONTAINERS[node.kind]
    if not any(v.holds_tensors for v in (*node.inputs, *node.outputs)):
        return builtins.ON_SCALARS.get(node.kind)
    return None


def is_traced_size(value: Value) -> bool:
    node = value.producer
    if node is None or node.kind == "prim::NumToTensor":
        return node is not None and node.inputs[0].type == "IntType"
    given = [each for each in node.inputs if _plain_constant(each) is None]
    return bool(_size_arithmetic(node) and given) and all(map(is_traced_size, given))


def _size_arithmetic(node: Node) -> Callable[..., Any] | None:
    kind = node.kind.rstrip("_")
    if kind == "aten::div":
        kind += f".{node.inputs[2].constant}" if node.inputs[2:] else ""
    return builtins.ON_TRACED_SIZES.get(kind)


def _plain_constant(value: Value) -> int | str | None:
    given = value.constant
    if isinstance(given, torch.Tensor):
        return int(given) if given.dim() == 0 and given.dtype == torch.int64 else None
    return given if type(given) in (int, str) else None


class Interpreter(nn.Module):
    """Some consecutive nodes as a function from their inputs to a tuple of their outputs."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]):
        super().__init__()
        self._nodes, self._inputs, self._outputs = nodes, inputs, outputs
        self._weights: dict[Value, str] = {}
        used = [v for top in nodes for node in top.walk() for v in operands(node) if v.is_constant]
        for index, given in enumerate(dict.fromkeys(used)):
            if isinstance(given.constant, torch.Tensor):
                self.register_buffer(f"weight_{index}", given.constant.detach())
                self._weights[given] = f"weight_{index}"
        self._numbers = {each: _plain_constant(each) for each in used}

    def forward(self, *args: Any) -> tuple[Any, ...]:
        values = dict(zip(self._inputs, args))
        for node in self._nodes:
            self._step(node, values)
        results = tuple(_as_tensor(self._read(each, values)) for each in self._outputs)
        for result, each in zip(results, self._outputs):
            if not _has_clear_type(result):
                raise UntypedResultError(each.producer)
        return results

    def _read(self, given: Value, values: dict[Value, Any]) -> Any:
        if given in self._weights:
            return getattr(self, self._weights[given])
        if given not in values:  # a constant; a list is copied, since it may be appended to
            constant = given.constant
            return values.setdefault(given, list(constant) if type(constant) is list else constant)
        return values[given]

    def _block(self, block: Block, args: Sequence[Any], values: dict[Value, Any]) -> list[Any]:
        values.update(zip(block.inputs, args))
        for node in block.nodes:
            self._step(node, values)
        return [self._read(each, values) for each in block.outputs]

    def _step(self, node: Node, values: dict[Value, Any]) -> None:
        if node.kind == "prim::Constant":
            return
        args = [self._read(each, values) for each in node.inputs]
        if node.kind == "prim::If":
            made = self._block(node.blocks[0 if args[0] else 1], [], values)
        elif node.kind == "prim::Loop":
            made = args[2:]
            for index in range(args[0]):
                made = self._block(node.blocks[0], [index, *made], values)[1:]
        elif node.kind in builtins.UNPACKING:
            made = list(args[0])
        else:
            result = self._call(node, args)
            made = [result][: len(node.outputs)] if len(node.outputs) < 2 else list(result)
        values.update(zip(node.outputs, made, strict=True))

    def _call(self, node: Node, args: list[Any]) -> Any:
        if node.kind == "prim::NumToTensor":
            return _TracedSize(args[0])
        numbers = [
            arg.number if isinstance(arg, _TracedSize) else self._numbers.get(given)
            for given, arg in zip(node.inputs, args)
        ]
        if any(isinstance(arg, _TracedSize) for arg in args) and all(
            n is not None for n in numbers
        ):
            if node.kind in builtins.SIZE_READERS:
                return numbers[0]
            if arithmetic := _size_arithmetic(node):
                if node.kind.endswith("_"):
                    args[0].number = arithmetic(*numbers)
                    return args[0]
                return _TracedSize(arithmetic(*numbers))
        args = list(map(_as_tensor, args))
        if function := builtin(node):
            return function(*args)
        op = tensor_op(node)
        if op is None:
            raise NotImplementedError(f"{node.kind} is for the TorchScript interpreter")
        if op.overloadpacket is aten._convolution:
            op, args = aten.convolution.default, args[:9]
        pairs = [(each, _enum(each, arg)) for each, arg in zip(op._schema.arguments, args)]
        keywords = {each.name: arg for each, arg in pairs if each.kwarg_only}
        return op(*(arg for each, arg in pairs if not each.kwarg_only), **keywords)


class UntypedResultError(Exception):
    """TorchScript could not tell the type of this value, such as an empty list."""


def operands(node: Node) -> list[Value]:
    return [*node.inputs, *(each for block in node.blocks for each in block.outputs)]


def _as_tensor(given: Any) -> Any:
    if not isinstance(given, _TracedSize):
        return given
    kinds = {torch.float64: float | torch.SymFloat, torch.bool: bool, torch.int64: object}
    dtype = next(dtype for dtype, kind in kinds.items() if isinstance(given.number, kind))
    return torch.scalar_tensor(given.number, dtype=dtype)


def _enum(declared: Any, given: Any) -> Any:
    kind = str(declared.real_type).removeprefix("Optional[").removesuffix("]")
    return builtins.ENUMS[kind][given] if kind in builtins.ENUMS and given is not None else given


def _has_clear_type(result: Any) -> bool:
    if isinstance(result, list | dict) and not result:
        return False
    items = result.values() if isinstance(result, dict) else result
    return not isinstance(result, list | dict | tuple) or all(map(_has_clear_type, items))


def nodes_on_stack(frame: FrameType | None) -> list[Node]:
    """The nodes being interpreted, innermost first."""
    nodes = []
    while frame is not None:
        if frame.f_code is Interpreter._step.__code__:
            nodes.append(frame.f_locals["node"])
        frame = frame.f_back
    return nodes


def locate(frame: FrameType | None) -> Origin:
    return next((node.origin for node in nodes_on_stack(frame)), Origin())
