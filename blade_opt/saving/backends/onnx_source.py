"""What an ONNX backend builds from. Its weights are those of the graph, so they cost no space."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


def onnx_file(source: dict[str, Any]) -> AbstractContextManager[Path]:
    import onnx  # a TensorRT engine that fits this machine loads without it

    from blade_opt.backends.onnx.model import OnnxModel

    model = OnnxModel(onnx.ModelProto.FromString(source["graph"]), source["weights"])
    return model.on_disk("engine")
