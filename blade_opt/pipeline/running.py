"""Running the user's samples on a module without advancing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from blade_opt.calls import Call
from blade_opt.capture.snapshot import HOOK_TABLES, own_hooks
from blade_opt.capture.state import ModuleState
from blade_opt.structure import split, unflatten


@dataclass
class Runner:
    function: Callable[..., Any]
    module: nn.Module
    state: ModuleState
    device: torch.device | None

    def run(self, call: Call, fake: bool = False) -> None:
        with self.state.preserved(self.device):
            if fake:
                self.silence_hooks()
            (call if fake else call.copy()).apply(self.function)

    def silence_hooks(self) -> None:
        """Until the state is restored. Fake tensors would spoil what a hook collects."""
        for each in self.module.modules():
            if any(own_hooks(each)):
                vars(each).update({table: {} for table in HOOK_TABLES})

    def outcome(self, call: Call, function: Callable[..., Any] | None = None) -> dict[str, Any]:
        """All that a call does: its result, its arguments afterwards, and the state it wrote."""
        call = call.copy()
        named = call.named()
        with self.state.preserved(self.device):
            result = call.apply(function or self.function, named)
            return self.effects(result, named)

    def effects(self, result: Any, named: dict[str, Any]) -> dict[str, Any]:
        if self.state.written:  # the result may be a view of state that is about to be restored
            structure, leaves = split(result)
            copies = (leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
            result = unflatten(structure, copies)
        return {"result": result, "arguments": named, "state": self.state.written_values()}
