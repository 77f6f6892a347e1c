"""Attributes that a module fills in on its first call, such as a cache of anchors."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from blade_opt.compare import Tolerance, compare

Attribute = tuple[nn.Module, str]
UNSET = object()


def same_value(one: Any, other: Any) -> bool:
    return compare(one, other, Tolerance(0.0)).problem is None


@dataclass
class LazyState:
    """Graphs hold the settled values, while the snapshot starts as the user's module was."""

    initial: dict[Attribute, Any] = field(default_factory=dict)
    settled: dict[Attribute, Any] = field(default_factory=dict)

    def settle(self) -> bool:
        """Does what a first call in range would. False if another call has set other values."""
        now = {(module, name): vars(module).get(name, UNSET) for module, name in self.settled}
        if not all(
            now[key] is self.initial[key] or same_value(now[key], self.settled[key]) for key in now
        ):
            return False
        _assign(self.settled)
        return True

    def unsettle(self) -> None:
        _assign(self.initial)


def _assign(values: dict[Attribute, Any]) -> None:
    for (module, name), value in values.items():
        if value is UNSET:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
