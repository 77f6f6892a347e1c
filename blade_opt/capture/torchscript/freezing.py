"""Making a private, inlined copy of a TorchScript module, through Torch's private API."""

import copy
from typing import Any

import torch
from torch.jit import ScriptModule

from blade_opt.capture.torchscript.jit import CALL_SITES, REGION_OP, add_node, source_line, walk

_UNFROZEN = "_blade_unfrozen"  # the copy that was frozen, which shares its weights


def frozen_copy(module: ScriptModule) -> ScriptModule:
    """Inlined, with weights as constants. Freezing shares weights, so it gets a copy."""
    sites = vars(module).get(CALL_SITES) or _call_sites(module)
    unfrozen = vars(module).get(_UNFROZEN)
    module = copy.deepcopy(getattr(module, "_actual_script_module", module)).eval()
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    methods = [name for name in module._c._method_names() if name != "forward"]
    frozen: Any = module
    for _ in range(2):  # a write in a branch that the first pass removes keeps weights from it
        frozen = torch.jit._recursive.wrap_cpp_module(torch._C._freeze_module(frozen._c, methods))
        if not any(True for _ in frozen.children()):
            break
        _repair_call_stacks(frozen, module)
    vars(frozen).update({CALL_SITES: sites, _UNFROZEN: module if unfrozen is None else unfrozen})
    for node in list(walk(frozen.graph)):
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
    for node in list(walk(frozen.graph)):  # pooling leaves some behind, in the middle of a run
        if node.kind() == "prim::Constant":
            node.moveAfter(frozen.graph.param_node())
    _format_messages_late(frozen.graph)
    return frozen


def _format_messages_late(graph: Any) -> None:
    """`torch._assert` gets its message made beforehand, which would split the run around it."""
    for node in reversed(list(walk(graph))):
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
        sound = {(node.sourceRange(), node.getModuleHierarchy()): node for node in walk(original)}
        for node in walk(frozen._c._get_method(name).graph):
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
    return (
        None
        if any(part is None for part in parts)
        else add_node(graph, maker, parts, kind).output()
    )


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
            if names and (source := source_line(node, users_only=True)):
                sites[".".join(filter(None, [path, *names]))] = source
    return sites
