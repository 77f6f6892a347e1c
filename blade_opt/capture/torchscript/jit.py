"""Every use of TorchScript's private API: reading a graph as plain data, and editing it."""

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
_CALL_SITES = "_blade_call_sites"
_UNFROZEN = "_blade_unfrozen"  # the copy that was frozen, which shares its weights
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
    index: int  # in the order of `_walk`, which is the same in every copy of the graph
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


def frozen_copy(module: ScriptModule) -> ScriptModule:
    """Inlined, with weights as constants. Freezing shares weights, so it gets a copy."""
    sites = vars(module).get(_CALL_SITES) or _call_sites(module)
    unfrozen = vars(module).get(_UNFROZEN)
    module = copy.deepcopy(getattr(module, "_actual_script_module", module)).eval()
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    methods = [name for name in module._c._method_names() if name != "forward"]
    frozen = module
    for _ in range(2):  # a write in a branch that the first pass removes keeps weights from it
        frozen = torch.jit._recursive.wrap_cpp_module(torch._C._freeze_module(frozen._c, methods))
        if not any(True for _ in frozen.children()):
            break
        _repair_call_stacks(frozen, module)
    vars(frozen).update({_CALL_SITES: sites, _UNFROZEN: module if unfrozen is None else unfrozen})
    for node in list(_walk(frozen.graph)):
        if node.kind() == REGION_OP:  # from an earlier `optimize`
            for output, declined in zip(node.outputs(), (False, None)):
                constant = frozen.graph.insertConstant(declined)
                constant.node().moveBefore(node)
                output.replaceAllUsesWith(constant)
            node.destroy()
        elif node.kind() == "prim::Uninitialized":  # never read, but Python could not be given it
            frozen.graph.setInsertPoint(node)
            if (blank := _blank(frozen.graph, node.output().type())) is not None:
                node.output().replaceAllUsesWith(blank)
            frozen.graph.setInsertPoint(frozen.graph.return_node())
    for clean_up in ("constant_propagation_immutable_types", "constant_pooling", "dce"):
        getattr(torch._C, f"_jit_pass_{clean_up}")(frozen.graph)
    for node in list(_walk(frozen.graph)):  # pooling leaves some behind, in the middle of a run
        if node.kind() == "prim::Constant":
            node.moveAfter(frozen.graph.param_node())
    _format_messages_late(frozen.graph)
    return frozen


def _format_messages_late(graph: Any) -> None:
    """`torch._assert` gets its message made beforehand, which would split the run around it."""
    for node in reversed(list(_walk(graph))):
        makes_text = node.kind() in ("aten::format", "aten::add") and node.outputsSize() == 1
        if makes_text and node.output().type().kind() == "StringType":
            users = [use.user for use in node.output().uses()]
            beside = users[0].owningBlock().nodes() if len(users) == 1 else ()
            if any(each.kind() == "prim::RaiseException" for each in beside):
                node.moveBefore(users[0])


def _repair_call_stacks(frozen: ScriptModule, unfrozen: ScriptModule) -> None:
    """Freezing frees the methods of a submodule that it keeps, though inlined nodes still name
    them, and an error in such a node would crash the process. The original's methods stay alive.
    """
    for name in frozen._c._method_names():
        original = unfrozen._c._get_method(name).inlined_graph
        sound = {(node.sourceRange(), node.getModuleHierarchy()): node for node in _walk(original)}
        for node in _walk(frozen._c._get_method(name).graph):
            if twin := sound.get((node.sourceRange(), node.getModuleHierarchy())):
                node.copyMetadata(twin)


def _blank(graph: Any, kind: Any) -> Any:
    """Some value of this type, or None if the type is a class."""
    constants = {"IntType": 0, "FloatType": 0.0, "BoolType": False, "StringType": ""}
    constants.update(NumberType=0, OptionalType=None, TensorType=torch.empty(0))
    if kind.kind() in constants:
        return graph.insertConstant(constants[kind.kind()])
    if kind.kind() not in ("ListType", "DictType", "TupleType"):
        return None
    parts = [_blank(graph, each) for each in kind.elements()] if kind.kind() == "TupleType" else []
    maker = f"prim::{kind.kind().removesuffix('Type')}Construct"
    return None if any(part is None for part in parts) else _add(graph, maker, parts, kind).output()


def restore_attributes(frozen: ScriptModule) -> None:
    """Makes what freezing removed reachable from Python again. The graph no longer reads it."""
    unfrozen = vars(frozen)[_UNFROZEN]
    for name, _ in torch._C._jit_debug_module_iterators(unfrozen._c)["named_attributes"]:  # type: ignore[attr-defined]
        if not hasattr(frozen, name):
            vars(frozen)[name] = getattr(unfrozen, name)


def _call_sites(root: ScriptModule) -> dict[str, str]:
    """The line that calls each submodule. Inlining keeps only the line inside Torch's layer."""
    sites = {}
    for path, module in root.named_modules():
        graph = module._c._get_method("forward").graph if module._c._has_method("forward") else None
        for node in graph.findAllNodes("prim::CallMethod") if graph else ():
            names: list[str] = []
            owner = node.inputsAt(0).node()
            while owner.kind() == "prim::GetAttr":
                names, owner = [owner.s("name"), *names], owner.input().node()
            if names and (source := _source(node, users_only=True)):
                sites[".".join(filter(None, [path, *names]))] = source
    return sites


def has_state(frozen: ScriptModule) -> bool:
    return any(node.kind() == "prim::SetAttr" for node in _walk(frozen.graph))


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


def _walk(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _walk(inner)


def read_graph(frozen: ScriptModule, prefix: str) -> Block:
    """The graph as plain data. `prefix` is the module's own path."""
    sites = vars(frozen)[_CALL_SITES]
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


def _source(node: Any, users_only: bool) -> str:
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
    source = _source(node, True) or next(filter(None, callers), "") or _source(node, False)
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
    nodes = list(_walk(graph))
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
        choice = _add(graph, "prim::If", [answered], *types)
        fast, original = choice.addBlock(), choice.addBlock()
        for member in members:
            member.moveBefore(original.returnNode())
        graph.setInsertPoint(fast)
        typed = _add(graph, "prim::unchecked_cast", [answer], torch.TupleType(types)).output()
        unpacked = _add(graph, "prim::TupleUnpack", [typed], *types)
        for each, old, new, merged in zip(cut.outputs, made, unpacked.outputs(), choice.outputs()):
            old.replaceAllUsesAfterNodeWith(choice, merged)
            fast.registerOutput(new)
            original.registerOutput(old)
            native[each] = merged
    graph.setInsertPoint(graph.return_node())
    graph.lint()


def _add(graph: Any, kind: str, inputs: list[Any], *types: Any) -> Any:
    node = graph.insertNode(graph.create(kind, inputs, len(types)))
    for output, wanted in zip(node.outputs(), types):
        output.setType(wanted)
    return node


def _call_region(graph: Any, key: str, inputs: list[Any], admitted: Any) -> Any:
    packed = _add(
        graph, "prim::TupleConstruct", inputs, torch.TupleType([v.type() for v in inputs])
    )
    given = [graph.insertConstant(key), packed.output(), admitted]
    return _add(graph, REGION_OP, given, torch.BoolType.get(), torch.AnyType.get()).outputs()
