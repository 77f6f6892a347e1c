"""The ways into an optimized TorchScript graph."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from blade_opt.calls import Call, Kind
from blade_opt.errors import BladeError, UnpreparedCallError
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.runtime.session import Miss, Session
from blade_opt.structure import Structure


def needs_module(cause: str) -> BladeError:
    return BladeError(
        f"This call needs the original module, since {cause}. "
        "Pass that as blade_opt.load(path, module=...)."
    )


class Gate:
    """Runs first in a module's graph, and answers None to turn its regions off for this call."""

    def __init__(self, ranges: Dispatcher) -> None:
        self.ranges = ranges

    def __call__(self, *args: Any) -> bool | None:
        try:
            self.ranges.select(args, {})
        except Miss as miss:
            self.ranges.session.record(miss)
            return None
        return True


class ScriptedForward:
    """Runs a Python module's script on the sorts of argument that it was checked with.

    `original` is None in a module that was loaded without its Python.
    """

    def __init__(
        self,
        session: Session,
        script: torch.jit.ScriptModule,
        original: Callable[..., Any] | None,
        kinds: Iterable[Kind],
        signature: inspect.Signature,
    ) -> None:
        self.session, self.script, self.original = session, script, original
        self.__signature__, self.kinds = signature, list(kinds)
        self._types = set(map(_types, self.kinds))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.original and (self.session.bypass.active or torch.compiler.is_compiling()):
            return self.original(*args, **kwargs)
        kind = Call.bind(self.__signature__, args, kwargs).kind
        if _types(kind) not in self._types:  # TorchScript would coerce or refuse them
            if self.original is None:
                raise needs_module("no sample had arguments of these types")
            self.session.record(Miss("no sample had arguments of these types"))
            return self.original(*args, **kwargs)
        try:
            return self.script(*args, **kwargs)
        except (RuntimeError, torch.jit.Error) as error:
            _refuse_again(error)
            if self.original is None:
                raise
            return self.original(*args, **kwargs)  # to raise it as Python would

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.original, memo)


class ScriptEntry:
    """The `forward` that Python sees on an optimized `ScriptModule`."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._method(*args, **kwargs)
        except RuntimeError as error:
            _refuse_again(error)
            raise


def _refuse_again(error: Exception) -> None:
    """TorchScript wraps what an op raises, so give a refused call its own error back."""
    marker = f"{UnpreparedCallError.__name__}: "
    if marker in str(error):
        raise UnpreparedCallError(str(error).rpartition(marker)[2].splitlines()[0]) from None


def _types(kind: Kind) -> Any:
    def erased(structure: Structure) -> Any:
        if len(structure) < 4:
            return structure[:2]
        children = tuple(map(erased, structure[3]))
        return (*structure[:3], frozenset(children) if structure[1] is list else children)

    return erased(kind.structure), frozenset(leaf is None for leaf in kind.leaves), kind.autocast
