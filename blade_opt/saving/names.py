"""What a file refers to by name: the functions in graphs, the names in guards, and classes."""

import ast
import enum
import functools
import importlib
import math
import operator
from collections import OrderedDict, namedtuple
from contextlib import suppress
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from blade_opt.ir import host_ops
from blade_opt.saving.archive import SavedFileError

_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        operator: "call getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge "
        "and_ or_ xor not_ lshift rshift",
        math: "ceil floor trunc sqrt",
        torch: " ".join(name for name in vars(torch) if name.startswith(("sym_", "_sym_"))),
        importlib.import_module("builtins"): "abs round min max",
        host_ops: "laid_out size_carrier on_copies",
    }.items()
    for name in names.split()
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_GUARD_PARTS = (ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
_GUARD_PARTS += (ast.Call, ast.Subscript, ast.Constant, ast.Tuple, ast.List, ast.Load)  # type: ignore[assignment]
_GUARD_PARTS += (ast.operator, ast.boolop, ast.unaryop, ast.cmpop)  # type: ignore[assignment]
_GUARD_NAMES = {*SYMPY_INTERP, "s", "math", "torch", "min", "max", "abs", "int", "float", "round"}
_MAKERS: dict[str, Any] = {
    "namedtuple": functools.partial(namedtuple, rename=True),
    "enum": enum.Enum,
}


def target_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return f"ops.{target}"
    if target not in _FUNCTION_NAMES:
        raise SavedFileError(f"a graph calls {target!r}, which a saved file cannot name")
    return _FUNCTION_NAMES[target]


def find_target(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    op = name.removeprefix("ops.")
    register_ops(op.partition(".")[0])
    try:
        return host_ops.find_op(op)
    except (AttributeError, ValueError):
        raise SavedFileError(
            f"it calls {op}, which is not defined here. Import the library that defines it first"
        ) from None


def register_ops(namespace: str) -> None:
    """Imports what defines common ops. Any others are for the user to import."""
    if namespace == "torchvision":
        with suppress(ImportError):
            importlib.import_module(namespace)
    elif namespace == "blade_opt":
        for name in ("kernels", "generation.attention", "generation.norm"):
            importlib.import_module(f"blade_opt.{name}")


def check_condition(text: str) -> None:
    """A guard is evaluated as Python, so it may hold only arithmetic on sizes."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        if isinstance(node, ast.Name):
            allowed = node.id in _GUARD_NAMES
        elif isinstance(node, ast.Attribute):
            name = ast.unparse(node)
            allowed = name in _FUNCTIONS or (name == f"math.{node.attr}" and node.attr[0] != "_")
        else:
            allowed = isinstance(node, _GUARD_PARTS)
        if not allowed:
            raise SavedFileError(f"it has a guard that is not arithmetic on sizes: {text[:80]!r}")


def describe_class(kind: Any) -> dict[str, Any]:
    """The name of a class or built-in function, and enough of it to make a stand-in."""
    module, name = kind.__module__, kind.__qualname__
    if not isinstance(kind, type):
        return {"module": module, "name": kind.__name__, "form": "function"}
    if kind is type(None) or kind is type(Ellipsis):
        module, name = "types", {"ellipsis": "EllipsisType"}.get(name, name)
    described = {"module": module, "name": name}
    if issubclass(kind, enum.Enum):
        return {**described, "form": "enum", "fields": list(kind.__members__)}
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return {**described, "form": "namedtuple", "fields": list(kind._fields)}
    return {**described, "form": "dict" if issubclass(kind, dict) else "object"}


def find_class(described: dict[str, Any]) -> Any:
    """None if it cannot be imported."""
    try:
        module = importlib.import_module(described["module"])
        found = functools.reduce(getattr, described["name"].split("."), module)
    except (ImportError, AttributeError):
        return None
    return found if isinstance(found, type) != (described["form"] == "function") else None


def stand_in(described: dict[str, Any]) -> Any:
    """A class with the same name and fields, and none of the methods."""
    name, form = described["name"].rpartition(".")[2], described["form"]
    if form in _MAKERS:
        made = _MAKERS[form](name, described["fields"])
    else:
        made = type(name, (OrderedDict,) if form == "dict" else (), {})
    made.__module__, made.__qualname__ = described["module"], described["name"]
    return made
