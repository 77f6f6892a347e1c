"""Models and samples, as they are named on the command line."""

import importlib
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blade_opt.errors import BladeError, summarize
from blade_opt.factories import make_model
from blade_opt.saving.api import load
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.file_kinds import checked_kind
from blade_opt.saving.files import explained
from blade_opt.saving.scripts import read_script
from blade_opt.shape_infer.samples import Sample

_TOKENIZER_OUTPUTS = {
    "transformers.tokenization_utils_base.BatchEncoding",
    "transformers.feature_extraction_utils.BatchFeature",
    "transformers.image_processing_base.BatchFeature",
    "tokenizers.Encoding",
}


def load_model(name: str) -> nn.Module:
    if Path(name).is_file():
        return _from_file(Path(name))
    if ":" not in name:
        raise BladeError(f"No such model file: {name}. For Python code, write module:factory.")
    return make_model(name)


def _from_file(path: Path) -> nn.Module:
    with explained(f"read the model {path}"), warnings.catch_warnings(action="ignore"):
        kind = checked_kind(path)
        if kind == "torchscript":
            return read_script(path, None)
        if kind == "pt2":
            try:
                return _Exported(torch.export.load(path))
            except RuntimeError as error:
                raise SavedFileError(summarize(error)) from error
    if kind == "blade":
        return load(path)
    raise BladeError(
        f"{path} is not a TorchScript file, a .pt2 file or a file from blade_opt.save. "
        "For Python code, write module:factory."
    )


class _Exported(nn.Module):
    """An exported program. Its own module checks inputs in hooks, and refuses `eval()`."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program = program.module()
        self.program._forward_pre_hooks.clear()
        self.program._forward_hooks.clear()
        self.forward = self.program.forward
        for each in self.modules():
            each.training = False


def load_samples(path: Path) -> Any:
    """Loads tensors and containers only, so the file cannot run code."""
    try:
        allowed: list[Any] = [Sample]
        for name in _TOKENIZER_OUTPUTS & set(
            torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ):
            module, _, attribute = name.rpartition(".")
            allowed.append((getattr(importlib.import_module(module), attribute), name))
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, weights_only=True)
    except pickle.UnpicklingError as error:
        raise BladeError(f"{path} holds more than tensors, containers and plain values.") from error
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        raise BladeError(f"Cannot read the samples {path}: {summarize(error)}") from error
