"""Noticing and undoing what a run changes in a module: tensors written, attributes set."""

import inspect
import random
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from blade_opt.capture.snapshot import HOOK_TABLES, own_hooks
from blade_opt.runtime.lazy_state import UNSET, Attribute
from blade_opt.shape_infer.watching import Watch, storage_key

_MAX_DEPTH = 4
_BOOKKEEPING = set(vars(nn.Module())) - {"_parameters", "_buffers", "training"}
_BOOKKEEPING |= {"_flat_weights", "_flat_weight_refs"}  # of nn.LSTM, which tracing refreshes
# transformers adds its hooks on first need, and sets this. They change no result, so both stay.
_HOOKED = "_output_capturing_hooks_installed"
_BOOKKEEPING |= {_HOOKED}
_OWN_PACKAGES = ("torch.", "builtins", "logging", "typing", "abc", "blade_opt.")
_SCALARS = (bool, int, float, str, bytes, type(None))


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _same(one: Any, other: Any) -> bool:
    if type(one) in (list, tuple) and type(other) is type(one):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (type(one) in _SCALARS and type(other) is type(one) and one == other)


def _outer_values(module: nn.Module) -> list[Any]:
    """The globals, closure cells and class attributes that the module's `forward` can name."""
    function = inspect.unwrap(type(module).forward)
    if type(module).__module__.startswith(_OWN_PACKAGES) or not inspect.isfunction(function):
        return []
    names = function.__code__.co_names
    found = [function.__globals__.get(name) for name in names]
    found += [vars(type(module)).get(name) for name in names]
    return found + list(inspect.getclosurevars(function).nonlocals.values())


def _hook_keys(module: nn.Module) -> set[int]:
    own, tables = list(own_hooks(module)), (vars(module).get(name, {}) for name in HOOK_TABLES)
    return {key for table in tables for key, hook in table.items() if hook in own}


class PythonState:
    """A shallow record of every mutable container that some modules can reach."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved: dict[int, tuple[Any, list[Any], set[nn.Module]]] = {}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._sequences: list[tuple[Any, Any, nn.Module]] = []
        self._hooks: dict[nn.Module, set[int]] = {}
        self._outer: dict[nn.Module, list[Any]] = {}
        self.tensors: list[torch.Tensor] = []
        for module in modules:
            self._attributes[module] = dict(vars(module))
            if isinstance(module, torch.jit.ScriptModule):
                self.tensors += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
                continue
            self._hooks[module] = _hook_keys(module)
            self._outer[module] = _outer_values(module)
            attributes = [item for key, item in vars(module).items() if key not in _BOOKKEEPING]
            for attribute in attributes + self._outer[module]:
                self._visit(attribute, module, _MAX_DEPTH)

    def _visit(self, value: Any, owner: nn.Module, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif depth == 0 or isinstance(value, (*_SCALARS, nn.Module, type, types.ModuleType)):
            return
        elif (position := _position(value)) is not None:
            self._sequences.append((value, position, owner))
        elif isinstance(value, dict | list | set | deque | tuple):
            _, contents, owners = self._saved.setdefault(
                id(value), (value, _contents(value), set())
            )
            if owner not in owners:
                owners.add(owner)
                for item in contents:
                    self._visit(item, owner, depth - 1)
        elif hasattr(value, "__dict__") and not type(value).__module__.startswith(_OWN_PACKAGES):
            self._visit(vars(value), owner, depth)

    def moved(self, apart_from: Collection[Attribute] = ()) -> set[nn.Module]:
        """The modules that can see a change since the record was made."""
        owners = {module for module, _ in self._assigned().keys() - set(apart_from)}
        return owners | self._moved_inside()

    def assignments(self) -> dict[Attribute, Any] | None:
        """The attributes that were set, or None if anything else changed too."""
        return None if self._moved_inside() else self._assigned()

    def _assigned(self) -> dict[Attribute, Any]:
        return {
            (module, name): vars(module).get(name, UNSET)
            for module, was in self._attributes.items()
            for name in (was.keys() | vars(module).keys()) - _BOOKKEEPING
            if not _same(was.get(name, UNSET), vars(module).get(name, UNSET))
        }

    def _moved_inside(self) -> set[nn.Module]:
        owners = {owner for item, was, owner in self._sequences if _position(item) != was}
        owners.update(m for m, was in self._outer.items() if not _same(_outer_values(m), was))
        owners.update(m for m, was in self._hooks.items() if _hook_keys(m) - was)
        for container, contents, reached_by in self._saved.values():
            if not _same(_contents(container), contents):
                owners |= reached_by
        return owners

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            for name in vars(module).keys() - attributes.keys() - {_HOOKED}:
                del vars(module)[name]
            vars(module).update(attributes)
        for module, was in self._hooks.items():  # or each run would add its hook once more
            for key, table in product(_hook_keys(module) - was, HOOK_TABLES):
                vars(module)[table].pop(key, None)
        for container, contents, _ in self._saved.values():
            if not _same(_contents(container), contents):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(contents[::2], contents[1::2]))
                else:
                    (container.update if isinstance(container, set) else container.extend)(contents)
        for item, was, _ in self._sequences:
            if _position(item) != was:
                _rewind(item, was)


def _position(value: Any) -> Any:
    """The state of a random generator or of a small array; None for anything else."""
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.ndarray) and value.nbytes <= 1 << 16 and not value.dtype.hasobject:
        return value.tobytes()
    return None


def _rewind(value: Any, position: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(position)
    elif isinstance(value, torch.Generator):
        value.set_state(torch.tensor(position, dtype=torch.uint8))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = position
    else:
        value[...] = np.frombuffer(position, value.dtype).reshape(value.shape)


def host_random_state() -> tuple[Any, str]:
    """Equal before and after code that draws from neither `random` nor `numpy.random`."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), f"{keys[:4]}{rest}"


@contextmanager
def same_randomness(device: torch.device | None) -> Iterator[None]:
    """Rewinds the global generators afterwards, so that each run inside draws the same numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class ModuleState:
    """Runs a module without advancing it, and remembers what runs tried to change."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._originals: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.weights = frozenset(map(storage_key, PythonState(module.modules()).tensors))
        self.stateful: set[nn.Module] = set()  # modules whose Python attributes move
        self.caches: set[Attribute] = set()  # set on every call, but always to the same value

    @property
    def written(self) -> set[int]:
        """The storages that calls write to."""
        return set(self._originals)

    def watch(self) -> Watch:
        return Watch(self.weights, self.before_write)

    def before_write(self, tensor: torch.Tensor) -> None:
        key = storage_key(tensor)
        if key in self.weights and key not in self._originals:
            self._originals[key] = (tensor.untyped_storage(), tensor.untyped_storage().clone())

    def written_values(self) -> list[torch.Tensor]:
        tensors = PythonState(self._module.modules()).tensors if self._originals else []
        return [tensor.clone() for tensor in tensors if storage_key(tensor) in self._originals]

    @contextmanager
    def preserved(self, device: torch.device | None, learn: bool = False) -> Iterator[None]:
        python = PythonState(self._module.modules())
        try:
            with same_randomness(device):
                yield
        finally:
            if learn:
                self.stateful |= python.moved()
            python.restore()
            for storage, original in self._originals.values():
                storage.copy_(original)
