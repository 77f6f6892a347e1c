"""The op through which a TorchScript graph calls its regions. None sends it to its own nodes."""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch

Handler = Callable[..., Any]
_handlers: weakref.WeakValueDictionary[str, Handler] = weakref.WeakValueDictionary()


def register(handler: Handler) -> str:
    """The key that calls `handler`, for as long as something else keeps it alive."""
    key = secrets.token_hex(8)
    _handlers[key] = handler
    return key


def find(key: str) -> Handler | None:
    return _handlers.get(key)


def decline(*args: Any, **kwargs: Any) -> None:
    """Stands for the original nodes, which TorchScript runs when the op answers None."""


def _region(key: str, arguments: tuple[Any, ...], admitted: bool) -> tuple[bool, Any]:
    handler = _handlers.get(key) if admitted else None
    answer = None if handler is None else handler(*arguments)
    return answer is not None, answer


_library = torch.library.Library("blade_opt", "FRAGMENT")
# Without CONSERVATIVE, TorchScript would drop calls that only write and merge random ones.
_library.define("region(str key, Any arguments, bool admitted) -> (bool, Any)", "CONSERVATIVE")
_library.impl("region", _region, "CompositeImplicitAutograd")
