"""A TensorRT engine fits one GPU type and one TensorRT version."""

from typing import Any

import torch

from blade_opt.backends.base import BuildError
from blade_opt.backends.tensorrt.builder import Builder
from blade_opt.backends.tensorrt.engine import TensorRTEngine
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.saving.backends.onnx_source import onnx_file


def pack(engine: TensorRTEngine) -> dict[str, Any]:
    plan, kernels = engine.serialize()
    return {
        "source": engine.source,
        "version": load_library().version,
        "profiles": engine.profiles,
        "plan": plan,
        "kernels": kernels,
    }


def restore(saved: dict[str, Any], device: torch.device) -> TensorRTEngine:
    if (version := load_library().version) != saved["version"]:
        raise BuildError(f"they were built by {saved['version']}, and this is {version}")
    return _engine(saved, saved["plan"], saved["kernels"], device)


def rebuild(saved: dict[str, Any], device: torch.device) -> TensorRTEngine:
    with onnx_file(saved["source"]) as path, torch.cuda.device(device):
        plan = Builder(load_library()).build(path, saved["profiles"], saved["source"]["tf32"])
    return _engine(saved, plan, b"", device)


def _engine(
    saved: dict[str, Any], plan: Any, kernels: bytes, device: torch.device
) -> TensorRTEngine:
    engine = TensorRTEngine(load_library(), plan, saved["profiles"], device)
    engine.source = saved["source"]
    engine.prepare(kernels)
    return engine
