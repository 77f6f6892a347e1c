"""What stands in for the user's Python in a module that was loaded without it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from blade_opt.calls import Call
from blade_opt.errors import BladeError
from blade_opt.ir.guards import Guard
from blade_opt.runtime.dispatch import Variant
from blade_opt.runtime.scripted import needs_module
from blade_opt.runtime.session import Miss


def without_engines(variant: Variant) -> Variant:
    """The graph as it was captured, which the later guards of conversion do not bind."""
    plain: list[Any] = [stretch.torch_layout for stretch in variant.stretches]
    return replace(variant, stretches=plain, late_guard=Guard(()))


def torch_graphs(variant: Variant) -> list[fx.Graph]:
    """Each stretch's graph as it was captured, whether or not the variant has its engines."""
    stretches: list[Any] = variant.stretches
    return [getattr(stretch, "torch_layout", stretch).graph for stretch in stretches]


class CapturedForward:
    """Runs the graphs of one function in Torch, at any size that their guards admit."""

    def __init__(
        self,
        signature: inspect.Signature,
        variants: Sequence[Variant],  # from `without_engines`
        original: Callable[..., Any] | None = None,
    ) -> None:
        self.__signature__, self.variants, self.original = signature, variants, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call.bind(self.__signature__, args, kwargs)
        tensors = [leaf for leaf in call.leaves if not isinstance(leaf, int)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise needs_module("an input requires gradients")
        alike = [variant for variant in self.variants if variant.kind == call.kind]
        variant = next((each for each in alike if each.admits(call)), None)
        if variant is None:
            what = "these sizes" if alike else "these dtypes, devices, flags or containers"
            raise needs_module(f"no graph was captured for {what}")
        try:
            return variant.run(call.leaves)
        except Miss as miss:
            raise needs_module(str(miss)) from None


class SavedModule(nn.Module):
    """`weights` is the file's record of the original's tensors, kept for saving again."""

    def __init__(self, forward: Callable[..., Any], weights: dict[str, Any], has_state: bool):
        super().__init__()
        vars(self).update(forward=forward, weights=weights, has_state=has_state, training=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedModule":
        if self.has_state:
            raise BladeError("Cannot copy a loaded module with state. Load it again.")
        return SavedModule(self.forward, vars(self)["weights"], has_state=False)
