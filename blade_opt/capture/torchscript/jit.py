"""Reading a TorchScript graph as plain data, and editing it, through Torch's private API."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from blade_opt.plan import Origin

REGION_OP = "blade_opt::region"
_LOCATION = re.compile(r'File "([^"]+)", line (\d+)|^(\S+\.py)\((\d+)\): ', re.MULTILINE)
CALL_SITES = "_blade_call_sites"
_TORCH = "/torch/"  # in any installation, since a saved module names files where it was made
_SCALAR_KINDS = {"IntType", "FloatType", "BoolType", "NumberType", "StringType", "NoneType"}


@dataclass(eq=False, repr=False)
class Value:
    name: str
    type: str  # "Tensor", "IntType", "ListType", ...
    passes: bool  # whether Python can hand such a value to TorchScript with its type intact
    holds_tensors: bool
    producer: "Node | None" = None
    users: list["Node | Block"] = field(default_factory=list)
    constant: Any = None

    @property
    def is_constant(self) -> bool:
        return self.producer is not None and self.producer.kind == "prim::Constant"


@dataclass(eq=False, repr=False)
class Block:
    inputs: list[Value]
    nodes: list["Node"] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Node:
    index: int  # in the order of `walk`, which is the same in every copy of the graph
    kind: str
    schema: torch.FunctionSchema | None
    origin: Origin
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        yield self
        for block in self.blocks:
            for node in block.nodes:
                yield from node.walk()


def signature_of(module: ScriptModule) -> inspect.Signature:
    Parameter = inspect.Parameter
    arguments = module._c._get_method("forward").schema.arguments[1:]
    names = [argument.name for argument in arguments]  # a trace of `*args` can repeat one
    return inspect.Signature(
        [
            Parameter(
                argument.name + (f"_{index}" if argument.name in names[:index] else ""),
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
            )
            for index, argument in enumerate(arguments)
        ]
    )


def has_state(frozen: ScriptModule) -> bool:
    return any(node.kind() == "prim::SetAttr" for node in walk(frozen.graph))


def as_function(frozen: ScriptModule, graph: Any = None) -> Callable[..., Any]:
    """Runs a copy of the graph on fresh state. The module itself stays unrun, and so editable."""
    function = torch._C._create_function_from_graph("forward", graph or frozen.graph.copy())
    signature = signature_of(frozen)

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with torch.jit.optimized_execution(False):
            return function(copy.deepcopy(frozen._c), *bound.arguments.values())

    return run


def walk(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from walk(inner)


def read_graph(frozen: ScriptModule, prefix: str) -> Block:
    """The graph as plain data. `prefix` is the module's own path."""
    sites = vars(frozen)[CALL_SITES]
    values: dict[int, Value] = {}
    numbers = iter(range(1 << 62))

    def define(given: Any, producer: Node | None) -> Value:
        kind = given.type()
        name = "Tensor" if kind.kind() == "TensorType" else kind.kind()
        made = Value(
            given.debugName(), name, _passes(kind), "Tensor" in kind.annotation_str, producer
        )
        made.constant = given.toIValue() if made.is_constant else None
        return values.setdefault(given.unique(), made)

    def use(given: Any, user: Node | Block) -> Value:
        values[given.unique()].users.append(user)
        return values[given.unique()]

    def read_block(source: Any) -> Block:
        block = Block([define(each, None) for each in source.inputs()])
        for each in source.nodes():
            text = each.schema()
            schema = None if text == "(no schema)" else torch._C.parse_schema(text)
            node = Node(next(numbers), each.kind(), schema, _origin(each, prefix, sites), [])
            node.inputs = [use(given, node) for given in each.inputs()]
            node.blocks = [read_block(inner) for inner in each.blocks()]
            node.outputs = [define(made, node) for made in each.outputs()]
            block.nodes.append(node)
        block.outputs = [use(given, block) for given in source.outputs()]
        return block

    return read_block(frozen.graph)


def _passes(kind: Any, nested: bool = False) -> bool:
    name = kind.kind()
    if name in _SCALAR_KINDS or name in ("TensorType", "DeviceObjType"):
        return True
    if name == "TupleType" and not kind.annotation_str.startswith("Tuple["):
        return False  # a named tuple
    if name == "OptionalType" and nested:
        return False
    inside = nested or name in ("ListType", "DictType")
    containers = ("ListType", "DictType", "TupleType", "OptionalType")
    return name in containers and all(_passes(each, inside) for each in kind.containedTypes())


def source_line(node: Any, users_only: bool) -> str:
    places = [(a or c, b or d) for a, b, c, d in _LOCATION.findall(node.sourceRange())]
    lines = (f"{Path(file).name}:{n}" for file, n in places if not (users_only and _TORCH in file))
    return next(lines, "")


def _origin(node: Any, prefix: str, sites: dict[str, str]) -> Origin:
    if scope := node.scopeName():  # traced
        names = scope.split("/")[-1].split(".")[1:]
    else:
        names = re.findall(r"([^.()]+)\([^()]*\)", node.getModuleHierarchy())
        names = [name for name in names if name not in ("SELF", "TOP", "UNKNOWN_INSTANCE")]
    callers = (sites.get(".".join(names[:depth])) for depth in range(len(names), 0, -1))
    source = source_line(node, True) or next(filter(None, callers), "") or source_line(node, False)
    path = ".".join(filter(None, [prefix, *names]))
    return Origin(source, (path,) if path else ())


@dataclass
class Cut:
    """Consecutive nodes of one block, to be offered to the region op under `key`."""

    key: str
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def insert_regions(graph: Any, model: Block, cuts: Sequence[Cut], gate: str | None) -> None:
    """Puts a call of the region op before each cut, whose nodes then run only if it declines.

    The nodes stay as the other branch. So a region can decline any call, TorchScript's alias
    analysis still sees every write, and the graph runs wherever the region is unknown.
    With `gate`, regions run only if that key accepts the module's own inputs.
    """
    nodes = list(walk(graph))
    native = dict(zip(model.inputs, graph.inputs()))
    for outer in model.nodes:
        for node in outer.walk():
            native.update(zip(node.outputs, nodes[node.index].outputs()))
            for block, source in zip(node.blocks, nodes[node.index].blocks()):
                native.update(zip(block.inputs, source.inputs()))
    graph.setInsertPoint(nodes[0] if nodes else graph.return_node())
    admitted = graph.insertConstant(True)
    if gate is not None:
        admitted, _ = _call_region(graph, gate, list(graph.inputs())[1:], admitted)
    for cut in cuts:
        members = [nodes[node.index] for node in cut.nodes]
        graph.setInsertPoint(members[0])
        answered, answer = _call_region(graph, cut.key, [native[v] for v in cut.inputs], admitted)
        made = [native[each] for each in cut.outputs]
        types = [each.type() for each in made]
        choice = add_node(graph, "prim::If", [answered], *types)
        fast, original = choice.addBlock(), choice.addBlock()
        for member in members:
            member.moveBefore(original.returnNode())
        graph.setInsertPoint(fast)
        typed = add_node(graph, "prim::unchecked_cast", [answer], torch.TupleType(types)).output()
        unpacked = add_node(graph, "prim::TupleUnpack", [typed], *types)
        for each, old, new, merged in zip(cut.outputs, made, unpacked.outputs(), choice.outputs()):
            old.replaceAllUsesAfterNodeWith(choice, merged)
            fast.registerOutput(new)
            original.registerOutput(old)
            native[each] = merged
    graph.setInsertPoint(graph.return_node())
    graph.lint()


def add_node(graph: Any, kind: str, inputs: list[Any], *types: Any) -> Any:
    node = graph.insertNode(graph.create(kind, inputs, len(types)))
    for output, wanted in zip(node.outputs(), types):
        output.setType(wanted)
    return node


def _call_region(graph: Any, key: str, inputs: list[Any], admitted: Any) -> Any:
    packed = add_node(
        graph, "prim::TupleConstruct", inputs, torch.TupleType([v.type() for v in inputs])
    )
    given = [graph.insertConstant(key), packed.output(), admitted]
    return add_node(graph, REGION_OP, given, torch.BoolType.get(), torch.AnyType.get()).outputs()
