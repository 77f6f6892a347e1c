"""TorchScript modules as data, and the keys by which their graphs call regions."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.jit import ScriptModule

from blade_opt.capture import torchscript
from blade_opt.capture.torchscript.jit import REGION_OP
from blade_opt.errors import summarize
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.names import register_ops


def region_calls(script: Any) -> Iterator[tuple[Any, str]]:
    """Each node that calls a region, with its key."""
    for node in script.graph.findAllNodes(REGION_OP):
        if (key := node.inputsAt(0).toIValue()) is None:
            raise SavedFileError("it came from a TorchScript file, so keep that file instead")
        yield node, key


def pack_script(script: ScriptModule) -> dict[str, Any]:
    """Torch's archive taken apart, so that its weights share blobs with those of the graphs."""
    try:
        saved = script._c.save_to_buffer()
    except RuntimeError as error:  # it calls Python
        raise SavedFileError(f"Torch cannot write its TorchScript: {summarize(error)}") from error
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return {"members": members, "torchvision": "torchvision::" in str(script.graph)}


def unpack_script(
    saved: dict[str, Any], keys: dict[str, str], device: torch.device | None
) -> ScriptModule:
    """With its regions called by the new `keys`, and everything on `device` if one is given."""
    if saved["torchvision"]:
        register_ops("torchvision")
    buffer = io.BytesIO()  # the members are never extracted, so their names reach no file system
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in saved["members"].items():
            archive.writestr(name, data)
    buffer.seek(0)
    script: Any = read_script(buffer, device)
    for node, key in list(region_calls(script)):
        script.graph.setInsertPoint(node)
        node.replaceInput(0, script.graph.insertConstant(keys.get(key, key)))
    return script


def read_script(file: Path | BinaryIO, device: torch.device | None) -> ScriptModule:
    try:
        with warnings.catch_warnings(action="ignore"):  # of a deprecation that is not the user's
            script = torchscript.load(file, map_location=device)
    except RuntimeError as error:
        raise SavedFileError(f"Torch cannot read its TorchScript: {summarize(error)}") from error
    if device is not None and script._c._has_method("forward"):
        _move_device_constants(script.graph, device)
    return script


def _move_device_constants(graph: Any, device: torch.device) -> None:
    """Freezing turns `weight.device` into a constant, which `map_location` leaves as it is."""
    for node in graph.findAllNodes("prim::Constant"):
        found = node.output().toIValue()
        if isinstance(found, torch.device) and found.type != "cpu":
            node.s_("value", str(device))
