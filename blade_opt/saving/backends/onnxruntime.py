"""ONNX Runtime's engine is its ONNX graph, which fits any CPU."""

from typing import Any

import torch

from blade_opt.backends.onnxruntime import OnnxRuntimeEngine, open_session
from blade_opt.saving.backends.onnx_source import onnx_file


def pack(engine: OnnxRuntimeEngine) -> dict[str, Any]:
    return {"source": engine.source, "guarded": engine.guarded}


def restore(saved: dict[str, Any], device: torch.device) -> OnnxRuntimeEngine:
    with onnx_file(saved["source"]) as path:
        engine = OnnxRuntimeEngine(open_session(path, torch.get_num_threads()))
    engine.source, engine.guarded = saved["source"], saved["guarded"]
    return engine


rebuild = restore
