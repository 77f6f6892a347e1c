"""Engines inside a TorchScript file.

Saving adds a saved file of the regions to the graph as a constant, and has each region get its key
from an op that loads that constant once. So Torch's own loader needs only `import blade_opt`.
"""

import io
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from blade_opt.runtime.module import SESSION_FINDERS
from blade_opt.runtime.session import Session
from blade_opt.saving.archive import SavedFileError, replacing
from blade_opt.saving.files import Input, Output, checked_device, explained
from blade_opt.saving.forwards import pack_regions
from blade_opt.saving.modules import pack_session
from blade_opt.saving.scripts import read_script, region_calls
from blade_opt.shape_infer.watching import storage_key

_KEY_OP = "blade_opt::saved_key"
_loaded: dict[int, tuple[Session, dict[str, str]]] = {}  # while the constant lives
_loading = threading.Lock()


def save_with_engines(script: ScriptModule, session: Session) -> None:
    """Replaces the two methods through which Torch writes this module."""
    to_buffer = partial(_to_buffer, script._c, session)
    vars(script).update(save_to_buffer=to_buffer, save=partial(_to_file, to_buffer))


def load_with_engines(path: Path, device: Any) -> ScriptModule:
    if device is None and not torch.cuda.is_available():
        device = "cpu"
    script = read_script(path, None if device is None else checked_device(device))
    if _find_session(script) is None:
        raise SavedFileError("it is TorchScript without engines, not a file from blade_opt.save")
    return script


def _to_file(to_buffer: Callable[..., bytes], path: Any, **options: Any) -> None:
    with explained(f"save {path}"), replacing(Path(path)) as file:
        file.write(to_buffer(**options))


def _to_buffer(native: Any, session: Session, **options: Any) -> bytes:
    # A deep copy would share its graph with the module in use.
    script: Any = read_script(io.BytesIO(native.save_to_buffer()), None)
    buffer = io.BytesIO()
    output = Output(buffer, session.device)
    output.add("session", pack_session(session))
    output.add("regions", pack_regions(script))
    output.finish()
    graph = script.graph
    graph.setInsertPoint(next(iter(graph.nodes()), graph.return_node()))
    payload = graph.insertConstant(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone())
    place = graph.insertConstant(torch.zeros(1, device=session.device))  # follows map_location
    for node, _ in list(region_calls(script)):
        graph.setInsertPoint(node)
        key = graph.insertNode(graph.create(_KEY_OP, [payload, place, node.inputsAt(0)], 1))
        node.replaceInput(0, key.output().setType(torch.StringType.get()))
    return script.save_to_buffer(**options)


def _load(payload: torch.Tensor, place: torch.Tensor) -> tuple[Session, dict[str, str]]:
    key = storage_key(payload)
    with _loading:
        if key not in _loaded:
            with explained("load the engines of a TorchScript file"):
                source = Input(io.BytesIO(payload.cpu().numpy().data), place.device)
                unpacker = source.unpacker(source.section("session"))
                _loaded[key] = unpacker.session, unpacker.regions(source.section("regions"))
                weakref.finalize(payload.untyped_storage(), _loaded.pop, key)
                for note in source.start_serving():
                    warnings.warn(note, stacklevel=2)
        return _loaded[key]


def _saved_key(payload: torch.Tensor, place: torch.Tensor, key: str) -> str:
    return _load(payload, place)[1].get(key, key)


def _find_session(module: Any) -> Session | None:
    is_script = isinstance(module, ScriptModule) and module._c._has_method("forward")
    node = module.graph.findNode(_KEY_OP) if is_script else None
    return node and _load(node.inputsAt(0).toIValue(), node.inputsAt(1).toIValue())[0]


SESSION_FINDERS.append(_find_session)
_library = torch.library.Library("blade_opt", "FRAGMENT")
_library.define("saved_key(Tensor payload, Tensor place, str key) -> str")
_library.impl("saved_key", _saved_key, "CompositeImplicitAutograd")
