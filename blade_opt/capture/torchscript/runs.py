"""Cutting a TorchScript graph into runs that can be traced, inside branches and loops too."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch

from blade_opt.capture.torchscript import builtins
from blade_opt.capture.torchscript.interpreter import builtin, is_traced_size, operands, tensor_op
from blade_opt.capture.torchscript.jit import Block, Node, Value
from blade_opt.ir.nodes import PURE_NAMESPACES

_MAX_UNROLLED_STEPS = 32
_COUNTING = ("prim::min", "prim::ListConstruct", "aten::sub", "aten::__range_length")
_STEERING = ("BoolType", "FloatType", "NumberType", "StringType")


@dataclass(frozen=True)
class Run:
    nodes: tuple[Node, ...]

    @property
    def inside(self) -> list[Node]:
        return [inner for node in self.nodes for inner in node.walk()]

    @property
    def inputs(self) -> list[Value]:
        own = {v for node in self.inside for v in node.outputs}
        own |= {v for node in self.inside for block in node.blocks for v in block.inputs}
        used = dict.fromkeys(v for node in self.inside for v in operands(node))
        return [each for each in used if each not in own and not each.is_constant]

    @property
    def outputs(self) -> list[Value]:
        own = {*self.inside, *(block for node in self.inside for block in node.blocks)}
        return [v for node in self.nodes for v in node.outputs if not own.issuperset(v.users)]


def computes(node: Node) -> bool:
    op = tensor_op(node)
    if op is None:
        return node.kind in ("aten::item", "aten::Bool", "aten::Float", "aten::tensor") and any(
            each.holds_tensors for each in (*node.inputs, *node.outputs)
        )
    return not op.is_view and not is_traced_size(node.outputs[0])


def sizes_by_data(node: Node) -> bool:
    op = tensor_op(node)
    if op is None:
        return computes(node) and node.kind != "aten::tensor"
    if node.kind == "aten::where":
        return len(node.inputs) == 1
    tagged = torch.Tag.dynamic_output_shape in op.tags and node.kind != "aten::index"
    return tagged or node.kind == "torchvision::nms"


class RunFinder:
    """`barriers` are nodes that stay in TorchScript, each with the cause if a trace found it."""

    def __init__(self, graph: Block) -> None:
        self.graph = graph
        self.barriers: dict[Node, str] = {}

    def find(self) -> tuple[list[Run], list[Node]]:
        """The runs, and the nodes outside them."""
        while True:
            outside: list[Node] = []
            runs = list(self._runs(self.graph, set(), outside))
            stuck = {node: "" for run in runs for node in _stuck_at_edges(run)}
            if not stuck:
                return runs, outside
            self.barriers.update(stuck)

    def _runs(self, block: Block, from_data: set[Value], outside: list[Node]) -> Iterator[Run]:
        nodes = [node for node in block.nodes if node.kind != "prim::Constant"]
        for liftable, group in groupby(nodes, key=lambda node: self._lifts(node, from_data)):
            if liftable:
                yield Run(tuple(group))
                continue
            for node in group:
                outside.append(node)
                for inner in node.blocks:
                    from_data.update(each for each in inner.inputs if not each.holds_tensors)
                    yield from self._runs(inner, from_data, outside)

    def _lifts(self, node: Node, from_data: set[Value]) -> bool:
        """Also adds to `from_data` the scalars that may differ between calls of equal shapes."""
        lifts = node not in self.barriers and self._is_traceable(node, from_data)
        if not lifts or from_data.intersection(node.inputs):
            from_data.update(each for each in node.outputs if not each.holds_tensors)
        return lifts

    def _is_traceable(self, node: Node, from_data: set[Value]) -> bool:
        if any(each in from_data and each.type in _STEERING for each in node.inputs):
            return False
        if node.blocks:
            if node.kind != "prim::If" and not _is_short_fixed_loop(node):
                return False
            # A branch that raises is only ever traced by a call that fails anyway.
            blocks = [
                b for b in node.blocks if all(n.kind != "prim::RaiseException" for n in b.nodes)
            ]
            return all(self._lifts(inner, from_data) for block in blocks for inner in block.nodes)
        if node.kind == "aten::is_grad_enabled":  # it may pick a kernel, but not be restored later
            return all(getattr(each, "kind", "") == "prim::If" for each in node.outputs[0].users)
        if node.kind in (*builtins.UNPACKING, "prim::Constant", "prim::NumToTensor") or builtin(
            node
        ):
            return True
        if node.kind in builtins.SIZE_READERS:
            return is_traced_size(node.inputs[0])
        op = tensor_op(node)
        return op is not None and op.namespace in PURE_NAMESPACES and not sizes_by_data(node)


def _is_short_fixed_loop(node: Node) -> bool:
    if node.kind != "prim::Loop":
        return False
    steps, enter, go_on = *node.inputs[:2], node.blocks[0].outputs[0]
    return enter.constant is True and go_on.constant is True and _is_small_and_fixed(steps)


def _is_small_and_fixed(count: Value) -> bool:
    """Whether it follows from constants, ranks and the lengths of lists, and not from sizes."""
    node = count.producer
    if node is None or count.is_constant:
        return node is not None and count.constant <= _MAX_UNROLLED_STEPS
    if node.kind in ("aten::len", "aten::dim"):
        return node.kind == "aten::dim" or node.inputs[0].type != "Tensor"
    varying = [each for each in node.inputs if not each.is_constant]
    return node.kind in _COUNTING and all(map(_is_small_and_fixed, varying))


def _stuck_at_edges(run: Run) -> Iterator[Node]:
    """Nodes whose values cannot cross between Python and TorchScript, which copies containers."""
    inputs = set(run.inputs)
    for top in run.nodes:
        for node in top.walk():
            given = inputs.intersection(operands(node))
            mutates = node.kind in builtins.MUTATING and node.inputs[0] in given
            if mutates or any(each.type in ("ClassType", "AnyType") for each in given):
                yield top
    for each in run.outputs:
        assert each.producer is not None
        if not each.passes or not (each.producer.inputs or each.producer.blocks):
            yield each.producer
