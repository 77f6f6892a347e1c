"""The module that `optimize` returns for an `nn.Module`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from blade_opt.errors import BladeError
from blade_opt.runtime.session import Session

SESSION_ATTRIBUTE = "_blade_session"
# For modules that Torch made, as `torch.jit.load` does, which carry no such attribute.
SESSION_FINDERS: list[Callable[[Any], Session | None]] = []


class OptimizedModule(nn.Module):
    """Calls like the original. Its other methods and attributes are those of the snapshot."""

    def __init__(self, module: nn.Module, entry: Callable[..., Any], session: Session) -> None:
        super().__init__()
        self.module = module
        vars(self).update({"forward": entry, SESSION_ATTRIBUTE: session, "training": False})

    def __getattr__(self, name: str) -> Any:
        module = self._modules.get("module")
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and hasattr(self._modules.get("module", ()), name):
            _refuse(f"set {name} on")
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "OptimizedModule":
        if mode:
            _refuse("train")
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        for tensor in (*self.parameters(), *self.buffers()):
            moved = fn(tensor.new_empty(0))
            if (moved.dtype, moved.device) != (tensor.dtype, tensor.device):
                _refuse("move or cast")
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("load weights into")

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimizedModule":
        """Nothing in a module without state can change, so a copy may share it all."""
        if session_of(self).has_state:
            raise BladeError("Cannot copy an optimized module with state. Optimize it again.")
        return OptimizedModule(self.module, self.forward, session_of(self))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise BladeError("An optimized module cannot be pickled. Use blade_opt.save.")


def _refuse(action: str) -> NoReturn:
    raise BladeError(
        f"Cannot {action} an optimized module: its engines hold a snapshot. "
        "Change the original and optimize it again."
    )


def session_of(fast: Any) -> Session:
    session = getattr(fast, "__dict__", {}).get(SESSION_ATTRIBUTE)
    session = session or next(filter(None, (find(fast) for find in SESSION_FINDERS)), None)
    if session is None:
        raise BladeError(f"Expected a module from blade_opt.optimize, not a {type(fast).__name__}.")
    return session
