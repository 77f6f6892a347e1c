"""Making the module that is passed to `load` agree with the one that was optimized."""

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import torch
from torch import nn

from blade_opt.capture.snapshot import snapshot
from blade_opt.runtime.lazy_state import Attribute
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.tensors import content_digest


def record_weights(
    module: nn.Module, stores: Callable[[torch.Tensor], bool], lazy: Collection[Attribute] = ()
) -> dict[str, Any]:
    """Each tensor that `stores` accepts, and of any other only its digest."""
    attributes = {
        (path, name): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if isinstance(value, torch.Tensor) and (each, name) not in lazy and stores(value)
    }
    return {
        "tensors": {
            name: tensor if stores(tensor) else content_digest(tensor)
            for name, tensor in _named_tensors(module).items()
        },
        "attributes": attributes,
        "training": {path: each.training for path, each in module.named_modules()},
    }


def matching_copy(module: nn.Module, weights: dict[str, Any], device: torch.device) -> nn.Module:
    """A snapshot of `module` on `device`, which shares its tensors with the loaded graphs."""
    if not isinstance(module, nn.Module):
        raise SavedFileError(f"module must be an nn.Module, not a {type(module).__name__}")
    own = snapshot(module).to(device)
    tensors, children = _named_tensors(own), dict(own.named_modules())
    unmatched = (tensors.keys() ^ weights["tensors"].keys()) | (
        children.keys() ^ weights["training"].keys()
    )
    if unmatched:
        raise _other_module(f"only one of them has {min(unmatched)}")
    for name, tensor in tensors.items():
        saved = weights["tensors"][name]
        if isinstance(saved, str):
            if content_digest(tensor) != saved:
                raise _other_module(f"{name} has other values")
        elif (tensor.dtype, tensor.shape) == (saved.dtype, saved.shape):
            tensor.data = saved
        else:
            raise _other_module(f"{name} was {saved.dtype} {list(saved.shape)}")
    for (path, name), saved in weights["attributes"].items():
        vars(children[path])[name] = saved
    for path, training in weights["training"].items():
        children[path].training = training
    return own


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(
        chain(
            module.named_parameters(remove_duplicate=False),
            module.named_buffers(remove_duplicate=False),
        )
    )


def _other_module(difference: str) -> SavedFileError:
    return SavedFileError(f"the module given is not the one that was optimized: {difference}")
