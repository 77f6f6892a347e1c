"""A private copy of the user's module, which later edits to the original cannot reach."""

import copy
import functools
import inspect
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from blade_opt.runtime.module import OptimizedModule

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# These hooks are part of the model's arithmetic, and trace like the rest of it.
_TRACEABLE_HOOKS = ("torch.nn.utils.", "transformers.")


_REPARAMETRIZATIONS = (WeightNorm, SpectralNorm, BasePruningMethod)


def own_hooks(module: nn.Module) -> Iterator[Any]:
    """The user's hooks on this very module."""
    for table in HOOK_TABLES:
        for hook in vars(module).get(table, {}).values():
            if not (getattr(hook, "__module__", None) or "").startswith(_TRACEABLE_HOOKS):
                yield hook


def snapshot(module: nn.Module) -> nn.Module:
    """A deep copy with frozen parameters. Hooks, and handles such as locks, stay shared."""
    modules = list(module.modules())
    memo: dict[int, Any] = {}
    for each in modules:
        if isinstance(each, OptimizedModule):
            memo[id(each)] = snapshot(each.module)
        for hook in own_hooks(each):
            if not any(getattr(hook, "__self__", hook) is owner for owner in modules):
                memo[id(hook)] = hook
        for attribute in (*vars(each).values(), *each.buffers(recurse=False)):
            if isinstance(attribute, torch.Tensor) and not attribute.is_leaf:
                memo[id(attribute)] = attribute.detach().clone()
            elif not _can_copy(attribute):
                memo[id(attribute)] = attribute
    result = copy.deepcopy(module, memo)
    for each in result.modules():
        vars(each).update({name: _rebound(item, memo) for name, item in vars(each).items()})
        for key, hook in list(vars(each).get("_forward_pre_hooks", {}).items()):
            if isinstance(hook, _REPARAMETRIZATIONS) and not each.training:
                hook.remove(each)  # it would compute the same weight again on every call
                del each._forward_pre_hooks[key]
        for parameter in each.parameters(recurse=False):
            parameter.detach_()
        if isinstance(each, nn.RNNBase):
            each.flatten_parameters()
    return result


def _rebound(attribute: Any, memo: dict[int, Any]) -> Any:
    """A function such as `lambda x: self.layer(x)` would still reach the original's weights."""
    if not isinstance(attribute, FunctionType) or not attribute.__closure__:
        return attribute
    held = inspect.getclosurevars(attribute).nonlocals
    cells = tuple(
        CellType(memo[id(held[name])]) if id(held.get(name)) in memo else cell
        for name, cell in zip(attribute.__code__.co_freevars, attribute.__closure__)
    )
    rebound = FunctionType(
        attribute.__code__, attribute.__globals__, None, attribute.__defaults__, cells
    )
    rebound.__kwdefaults__ = attribute.__kwdefaults__
    return functools.update_wrapper(rebound, attribute) if vars(attribute) else rebound


def _can_copy(attribute: Any) -> bool:
    if isinstance(attribute, torch.Tensor | nn.Module | torch._C.ScriptModule):
        return True
    if inspect.isroutine(attribute) or hasattr(attribute, "__deepcopy__"):
        return True
    try:
        attribute.__reduce_ex__(4)
    except TypeError:
        return False
    return True
