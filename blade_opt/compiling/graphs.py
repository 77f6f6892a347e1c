"""The backend, which optimizes a graph on its first call, since only then there is real data."""

import itertools
import logging
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from blade_opt.api import optimize, report
from blade_opt.compiling.subject import Roles, Subject
from blade_opt.compiling.weights import Snapshot
from blade_opt.config import Config, resolve_config
from blade_opt.debug.report import Report
from blade_opt.errors import ConfigError, SampleError
from blade_opt.ir.sizes import Binding
from blade_opt.runtime.module import session_of

_log = logging.getLogger("blade_opt")
_MAX_BUILDS = 4  # for one set of weights; then they are changing too often to be worth it
_MAX_WEIGHT_SETS = 64  # layers of one class may share a graph
_NOT_HERE = {
    "shapes": "Use torch._dynamo.mark_dynamic(tensor, dim, min=, max=).",
    "torch_executed_modules": "Wrap the module in torch.compiler.disable.",
    "on_miss": "Use torch.compiler.set_stance('fail_on_recompile').",
}
_graphs: weakref.WeakValueDictionary[int, "CompiledGraph"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Any = None, mode: Any = None
) -> "CompiledGraph":
    """`options` holds those of `optimize`, and may name a `config`."""
    return CompiledGraph(graph, {**(options or {}), **({"mode": mode} if mode else {})})


def compiled_reports() -> list[Report]:
    """A report for each graph that `torch.compile` runs through blade_opt, oldest first."""
    slots = (slot for graph in list(_graphs.values()) for slot in graph.slots.values())
    return [report(slot.built.fast) for slot in slots if slot.built]


@dataclass
class _Built:
    fast: Any
    held: list[int]
    passed: list[int]
    snapshot: Snapshot
    constants: list[str]
    low: Binding
    high: Binding

    def covers(self, sizes: Binding) -> bool:
        return all(self.low[symbol] <= size <= self.high[symbol] for symbol, size in sizes.items())

    def is_current(self, args: Sequence[Any], constants: list[str]) -> bool:
        weights = [args[index] for index in self.held]
        return constants == self.constants and self.snapshot.matches(weights)


@dataclass
class _Slot:
    """What one set of weight tensors has been optimized to."""

    built: _Built | None = None
    builds: int = 0
    seen: list[Binding] = field(default_factory=list)


class CompiledGraph:
    def __init__(self, graph: fx.GraphModule, options: dict[str, Any]) -> None:
        self._roles, self._options = Roles(graph), options
        self._number, self._lock = next(_numbers), threading.Lock()
        self._warned: set[str] = set()
        self.slots: dict[tuple[int, ...], _Slot] = {}
        _graphs[self._number] = self

    def __call__(self, *args: Any) -> Any:
        built = self._built_for(args)
        if built is None:
            return self._roles.graph.forward(*args)
        return built.fast(*[args[index] for index in built.passed])

    def _built_for(self, args: Sequence[Any]) -> _Built | None:
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args):
            self._warn("gradients are on. Call it under torch.no_grad()")
            return None
        key = tuple([id(args[index]) for index in self._roles.weights])
        sizes = self._roles.binding(args)
        with self._lock:
            if key not in self.slots:
                if len(self.slots) >= _MAX_WEIGHT_SETS:
                    self._warn(f"it has met more than {_MAX_WEIGHT_SETS} sets of weights")
                    return None
                self.slots[key] = _Slot()
                for index in self._roles.weights[:1]:  # engines go when their module does
                    weakref.finalize(args[index], _forget, weakref.ref(self), key)
            slot = self.slots[key]
            if slot.built and not slot.built.is_current(args, self._roles.constants(args)):
                slot.built = None
            if slot.built and slot.built.covers(sizes):
                return slot.built
            if slot.builds >= _MAX_BUILDS:
                self._warn("its weights, floats or sizes keep changing")
                return None
            slot.seen.append(sizes)
            slot.built = self._build(args, slot.seen)
            slot.builds += 1 if slot.built else _MAX_BUILDS
            return slot.built

    def _build(self, args: Sequence[Any], seen: list[Binding]) -> _Built | None:
        roles, config = self._roles, self._config()
        low, high = roles.span(seen)
        parameters = [i for i in roles.weights if isinstance(args[i], torch.nn.Parameter)]
        # What the graph writes to must be the module's own tensor, so it is passed, not held.
        for held in dict.fromkeys(map(tuple, (roles.weights, parameters, ()))):
            passed = roles.passed(held)
            inputs = tuple(args[index] for index in passed)
            options = {
                "shapes": roles.shapes(passed, low, high),
                "dump_dir": config.dump_dir and config.dump_dir / f"graph_{self._number}",
            }
            try:
                fast = optimize(Subject(roles, held, args), inputs, config, **options)
            except SampleError as error:  # Torch raises it next, in its own words
                self._warn(str(error))
                return None
            if not session_of(fast).has_state:
                snapshot = Snapshot(list(fast.module._buffers.values()))
                return _Built(fast, list(held), passed, snapshot, roles.constants(args), low, high)
        self._warn("it changes state of its own")
        return None

    def _config(self) -> Config:
        """Read on the first call, since Dynamo would wrap an error from the backend in its own."""
        options = dict(self._options)
        config = resolve_config(options.pop("config", None), options)
        for name, advice in _NOT_HERE.items():
            if getattr(config, name) != getattr(Config(), name):
                raise ConfigError(f"{name} does not apply under torch.compile. {advice}")
        return config

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            _log.warning("A graph from torch.compile runs in Torch: %s.", cause)


def _forget(graph: weakref.ref[CompiledGraph], key: tuple[int, ...]) -> None:
    if alive := graph():
        alive.slots.pop(key, None)
