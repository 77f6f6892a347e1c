"""The functions that an optimized module is made of, as data and back."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.jit import ScriptModule

from blade_opt.runtime import script_op
from blade_opt.runtime.dispatch import Dispatcher, Variant
from blade_opt.runtime.scripted import Gate, ScriptedForward
from blade_opt.runtime.session import Session
from blade_opt.runtime.stretch import Layout
from blade_opt.saving.engines import Arrival
from blade_opt.saving.fallback import CapturedForward, torch_graphs
from blade_opt.saving.scripts import pack_script, region_calls, unpack_script
from blade_opt.saving.stretches import pack_stretch, unpack_stretch

FORWARDS = (Dispatcher, ScriptedForward, ScriptModule)
_PLAIN = (bool, int, float, str, type(None))


def pack_forward(forward: Any) -> dict[str, Any]:
    if isinstance(forward, ScriptModule):
        return {"form": "script", "script": pack_script(forward), "regions": pack_regions(forward)}
    if isinstance(forward, Gate):
        return {"form": "gate", "ranges": pack_forward(forward.ranges)}
    signature = list(map(_pack_parameter, forward.__signature__.parameters.values()))
    if isinstance(forward, ScriptedForward):
        content = {"script": pack_forward(forward.script), "kinds": forward.kinds}
        return {"form": "scripted", "signature": signature, **content}
    if isinstance(forward, CapturedForward):
        variants = [_pack_variant(each, torch_graphs(each)) for each in forward.variants]
        return {"form": "captured", "signature": signature, "variants": variants}
    variants = [_pack_variant(v, list(map(pack_stretch, v.stretches))) for v in forward.variants]
    return {
        "form": "dispatcher",
        "signature": signature,
        "variants": variants,
        "ranges": forward.ranges,
    }


def pack_regions(script: ScriptModule) -> dict[str, Any]:
    handlers = {key: script_op.find(key) for _, key in region_calls(script)}
    return {key: pack_forward(handler) for key, handler in handlers.items() if handler}


def _pack_parameter(parameter: inspect.Parameter) -> list[Any]:
    """Binding a call looks at no default but a plain one."""
    named = [parameter.name, parameter.kind.name]
    if parameter.default is parameter.empty:
        return named
    return [*named, parameter.default if type(parameter.default) in _PLAIN else ...]


def _pack_variant(variant: Variant, stretches: list[Any]) -> dict[str, Any]:
    saved = {each.name: getattr(variant, each.name) for each in fields(variant)}
    return {**saved, "stretches": stretches, "repeats": sorted(variant.repeats)}


@dataclass
class Unpacker:
    session: Session
    arrival: Arrival
    moved_to: torch.device | None  # if not the device that it was saved from

    def forward(self, saved: dict[str, Any], original: Any = None) -> Any:
        """`original` is the user's own function, which takes the calls that miss."""
        form, session = saved["form"], self.session
        if form == "script":
            return unpack_script(saved["script"], self.regions(saved["regions"]), self.moved_to)
        if form == "gate":
            return Gate(self.forward(saved["ranges"], bool))
        signature = inspect.Signature(list(map(_unpack_parameter, saved["signature"])))
        if form == "scripted":
            script = self.forward(saved["script"])
            return ScriptedForward(session, script, original, saved["kinds"], signature)
        variants = [self._variant(each, form == "captured") for each in saved["variants"]]
        if form == "captured":
            return CapturedForward(signature, variants, original)
        return Dispatcher(session, signature, original, variants, saved["ranges"])

    def regions(self, saved: dict[str, Any]) -> dict[str, str]:
        """Each region's new key by its old one, since the saved module may still be alive."""
        handlers = {key: self.forward(each, script_op.decline) for key, each in saved.items()}
        self.session.keep_alive += handlers.values()
        return {key: script_op.register(handler) for key, handler in handlers.items()}

    def _variant(self, saved: dict[str, Any], in_torch: bool) -> Variant:
        stretches: list[Any] = [
            Layout("torch", each) if in_torch else unpack_stretch(each, self.session, self.arrival)
            for each in saved["stretches"]
        ]
        self.session.stretches += [] if in_torch else stretches
        return Variant(**{**saved, "stretches": stretches, "repeats": set(saved["repeats"])})


def _unpack_parameter(saved: list[Any]) -> inspect.Parameter:
    name, kind, *default = saved
    given = default[0] if default else inspect.Parameter.empty
    return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=given)
