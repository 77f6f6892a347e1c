"""One call of a module, in a form that does not depend on how its arguments were spelled."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from blade_opt.config import Shape
from blade_opt.structure import Leaf, Structure, leaf_names, split, unflatten

Shapes = tuple[Shape, ...]  # one per leaf; an int counts as the shape (value,)
Autocast = tuple[tuple[str, torch.dtype], ...]


def autocast_state() -> Autocast:
    """The device types on which autocast is on, each with its dtype."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    wanted, current = dict(state), dict(autocast_state())
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if (dtype := wanted.get(device)) != current.get(device):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        yield


def shapes_of(leaves: Sequence[Leaf]) -> Shapes:
    return tuple((leaf,) if isinstance(leaf, int) else tuple(leaf.shape) for leaf in leaves)


def volume(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def repeats_in(leaves: Sequence[Leaf]) -> tuple[int, ...]:
    """For each tensor the position where it first stands; empty if all are distinct."""
    ids = [id(leaf) for leaf in leaves if type(leaf) is not int]
    return () if len(set(ids)) == len(ids) else tuple(map(ids.index, ids))


@dataclass(frozen=True)
class Kind:
    """All that must be equal for two calls to share a graph. Only their sizes differ."""

    structure: Structure
    leaves: tuple[tuple[torch.dtype, int, torch.device, torch.layout] | None, ...]
    autocast: Autocast


@dataclass(frozen=True)
class Call:
    """Arguments by parameter name, without those that equal their default."""

    signature: inspect.Signature
    structure: Structure
    leaves: tuple[Leaf, ...]
    autocast: Autocast

    @classmethod
    def bind(cls, signature: inspect.Signature, args: Any, kwargs: Any) -> "Call":
        """Raises TypeError if the arguments do not fit the signature."""
        named = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(value)
            elif not _is_default(value, parameter):
                named[name] = value
        structure, leaves = split(named)
        return cls(signature, structure, tuple(leaves), autocast_state())

    @property
    def kind(self) -> Kind:
        return Kind(self.structure, tuple(map(_describe, self.leaves)), self.autocast)

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.leaves)

    @property
    def names(self) -> list[str]:
        return leaf_names(self.structure)

    def named(self) -> dict[str, Any]:
        """The arguments, in fresh containers."""
        return unflatten(self.structure, iter(self.leaves))

    def apply(self, function: Callable[..., Any], named: dict[str, Any] | None = None) -> Any:
        """Calls `function` with these arguments, positionally where its signature allows."""
        rest = dict(self.named() if named is None else named)
        bound = self.signature.bind_partial()
        parameters = self.signature.parameters.values()
        has_extras = any(p.kind is p.VAR_POSITIONAL and p.name in rest for p in parameters)
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                bound.arguments[parameter.name] = rest
            elif parameter.name in rest:
                bound.arguments[parameter.name] = rest.pop(parameter.name)
            elif parameter.default is not parameter.empty and (
                has_extras or parameter.kind is parameter.POSITIONAL_ONLY
            ):
                bound.arguments[parameter.name] = parameter.default
        with autocast_as(self.autocast):
            return function(*bound.args, **bound.kwargs)

    def with_leaves(self, leaves: Sequence[Leaf]) -> "Call":
        return replace(self, leaves=tuple(leaves))

    def copy(self) -> "Call":
        """A call that may be written to. A tensor that stands twice still does."""
        tensors = {id(leaf): leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)}
        copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
        return self.with_leaves([copies.get(id(leaf), leaf) for leaf in self.leaves])

    def resized(self, shapes: Shapes) -> "Call":
        """The same real values, cropped or repeated to other shapes."""
        return self.with_leaves(list(map(_resized, self.leaves, shapes)))


def _describe(leaf: Leaf) -> tuple[torch.dtype, int, torch.device, torch.layout] | None:
    return None if isinstance(leaf, int) else (leaf.dtype, leaf.dim(), leaf.device, leaf.layout)


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    # Ints are leaves, and stay so when they happen to equal the default.
    default = parameter.default
    plain = type(value) is type(default) and isinstance(value, bool | float | str | None)
    return plain and repr(value) == repr(default)


def _resized(leaf: Leaf, shape: Shape) -> Leaf:
    if isinstance(leaf, int):
        return shape[0]
    if leaf.numel() == 0:
        return leaf.new_zeros(shape)
    for dim, (have, want) in enumerate(zip(leaf.shape, shape)):
        if have != want:
            leaf = leaf.index_select(dim, torch.arange(want, device=leaf.device) % have)
    return leaf
