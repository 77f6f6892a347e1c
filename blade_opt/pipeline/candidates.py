"""Which backends take part, given the `backend` option and this machine."""

import importlib

import torch

from blade_opt.backends.base import Backend, BackendUnavailableError
from blade_opt.config import Config
from blade_opt.errors import ConfigError

# Imported on use, so that `import blade_opt` stays quick and needs no TensorRT.
_CLASSES = {
    "tensorrt": ("blade_opt.backends.tensorrt.backend", "TensorRT"),
    "onnxruntime": ("blade_opt.backends.onnxruntime", "OnnxRuntime"),
    "inductor": ("blade_opt.backends.inductor", "Inductor"),
    "fused": ("blade_opt.backends.fused", "Fused"),
}
# Quickest to prepare first, since `time_budget` cuts from the end.
BY_DEVICE = {"cpu": ["onnxruntime", "inductor"], "cuda": ["fused", "tensorrt", "inductor"]}
_COMPILES_WHOLE = {"cpu": "onnxruntime", "cuda": "tensorrt"}


def load_backend(name: str, device: torch.device) -> Backend:
    """Raises BackendUnavailableError."""
    module, kind = _CLASSES[name]
    return getattr(importlib.import_module(module), kind)(device)


def choose_backends(config: Config, device: torch.device) -> tuple[list[Backend], list[str]]:
    """The usable candidates, and for each other one why it is not."""
    names = BY_DEVICE[device.type]
    if config.backend in names:
        names = [config.backend]
    elif config.backend != "auto":
        raise ConfigError(
            f"backend={config.backend!r} cannot serve a module on {device}. "
            f"Move the module and its samples, or choose auto, {' or '.join(names)}."
        )
    elif config.require_full_compilation:
        names = [_COMPILES_WHOLE[device.type]]
    backends, missing = [], []
    for name in names:
        try:
            backends.append(load_backend(name, device))
        except BackendUnavailableError as error:
            missing.append(str(error))
    return backends, missing
