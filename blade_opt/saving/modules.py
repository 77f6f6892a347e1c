"""A whole optimized module as data, and back."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from blade_opt.capture.snapshot import own_hooks
from blade_opt.config import Config
from blade_opt.plan import Plan, Reason
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.runtime.lazy_state import UNSET, LazyState
from blade_opt.runtime.module import SESSION_ATTRIBUTE, OptimizedModule, session_of
from blade_opt.runtime.scripted import ScriptedForward, ScriptEntry
from blade_opt.runtime.session import Session
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.fallback import CapturedForward, SavedModule, without_engines
from blade_opt.saving.forwards import FORWARDS, Unpacker, pack_forward
from blade_opt.saving.weights import matching_copy, record_weights
from blade_opt.structure import split, unflatten

_SAVED_OPTIONS = ("backend", "precision", "on_miss")  # the others only steer a build


def pack_session(session: Session) -> dict[str, Any]:
    """Clusters are saved with their layouts, and counters not at all."""
    kept = [each.name for each in fields(Plan) if each.name not in ("clusters", "misses")]
    return {
        "options": {name: getattr(session.config, name) for name in _SAVED_OPTIONS},
        "plan": {name: getattr(session.plan, name) for name in kept},
        "has_state": session.has_state,
        "ranges": session.ranges,
    }


def unpack_session(saved: dict[str, Any], device: torch.device) -> Session:
    config, plan = Config(**saved["options"]), Plan(**saved["plan"])
    return Session(config, device, plan, ranges=saved["ranges"], has_state=saved["has_state"])


def pack_module(fast: Any) -> dict[str, Any]:
    saved = {"session": pack_session(session_of(fast))}
    if isinstance(fast, ScriptModule):
        return {**saved, "script": pack_forward(fast)}
    entry, root = fast.forward, fast.module
    entry = entry if isinstance(entry, Dispatcher) else None
    installed = {path: vars(each).get("forward") for path, each in root.named_modules()}
    forwards: dict[str, Any] = {
        path: each for path, each in installed.items() if isinstance(each, FORWARDS)
    }
    whole = None if entry and entry.variants else _whole_forward(fast)
    if whole is not None:
        forwards[""] = whole
    return {
        **saved,
        "entry": entry and pack_forward(entry),
        "forwards": {path: pack_forward(each) for path, each in forwards.items()},
        "needs_module": needs_module(fast),
        "lazy": _pack_lazy(session_of(fast).lazy, root),
    }


def _whole_forward(fast: OptimizedModule) -> CapturedForward | ScriptedForward | None:
    """What does all that the root's `forward` does, though it may have been found no faster."""
    forward = fast.module.forward
    if any(own_hooks(fast.module)):
        return None
    if isinstance(forward, CapturedForward | ScriptedForward):
        return forward
    original = forward.original if isinstance(forward, Dispatcher) else forward
    known = (
        each
        for each in session_of(fast).keep_alive
        if isinstance(each, CapturedForward | ScriptedForward)
    )
    return next((each for each in known if each.original == original), None)


def needs_module(fast: Any) -> str | None:
    """Why no call can run without the user's Python, if that is so."""
    if not isinstance(fast, OptimizedModule):
        return None
    if getattr(fast.forward, "variants", None) or _whole_forward(fast):
        return None
    fallbacks = session_of(fast).plan.fallbacks
    causes = (each.detail for each in fallbacks if each.reason is Reason.NOT_CAPTURED)
    cause = "it has a hook" if any(own_hooks(fast.module)) else next(causes, "it was not captured")
    return f"{type(fast.module).__name__}.forward stayed in Python ({cause})"


def pack_weights(fast: Any, is_stored: Callable[[torch.Tensor], bool]) -> dict[str, Any] | None:
    """Whole if the module's Python must run. Otherwise, whole where the graphs hold them anyway."""
    if not isinstance(fast, OptimizedModule):
        return None
    if isinstance(fast.module, SavedModule):
        return vars(fast.module)["weights"]
    stores = (lambda tensor: tensor.layout == torch.strided) if needs_module(fast) else is_stored
    return record_weights(fast.module, stores, session_of(fast).lazy.settled)


def _pack_lazy(lazy: LazyState, root: nn.Module) -> dict[tuple[str, str], Any]:
    paths = {module: path for path, module in root.named_modules()}
    settled = lazy.settled.items()
    return {(paths[module], name): split(value) for (module, name), value in settled}


def unpack_module(
    saved: dict[str, Any], weights: Any, unpacker: Unpacker, module: nn.Module | None
) -> nn.Module:
    if "script" in saved:
        script = unpacker.forward(saved["script"])
        entry = ScriptEntry(script.forward)
        vars(script).update({"forward": entry, SESSION_ATTRIBUTE: unpacker.session})
        return script
    if module is None:
        return _alone(saved, weights, unpacker)
    return unpack_around(matching_copy(module, weights, unpacker.session.device), saved, unpacker)


def _alone(saved: dict[str, Any], weights: Any, unpacker: Unpacker) -> OptimizedModule:
    if saved["needs_module"]:
        raise SavedFileError(
            f"{saved['needs_module']}, so it needs the original module. "
            "Pass that as blade_opt.load(path, module=...)"
        )
    entry = saved["entry"] and unpacker.forward(saved["entry"])
    if entry and entry.variants:
        whole = CapturedForward(entry.__signature__, list(map(without_engines, entry.variants)))
    else:
        whole = unpacker.forward(saved["forwards"][""])
    if entry:
        entry.original = whole
    root = SavedModule(whole, weights, unpacker.session.has_state)
    return OptimizedModule(root, entry or whole, unpacker.session)


def unpack_around(root: nn.Module, saved: dict[str, Any], unpacker: Unpacker) -> OptimizedModule:
    session, modules = unpacker.session, dict(root.named_modules())
    for (path, name), (structure, leaves) in saved["lazy"].items():
        session.lazy.initial[modules[path], name] = vars(modules[path]).get(name, UNSET)
        session.lazy.settled[modules[path], name] = unflatten(structure, iter(leaves))
    for path, each in saved["forwards"].items():
        forward = unpacker.forward(each, modules[path].forward)
        if isinstance(forward, CapturedForward):  # no faster than the module's own
            session.keep_alive.append(forward)
        else:
            vars(modules[path])["forward"] = forward
    entry: Any = root
    if saved["entry"]:
        original = root.forward if saved["entry"]["variants"] else root
        entry = unpacker.forward(saved["entry"], original)
    return OptimizedModule(root, entry, session)
