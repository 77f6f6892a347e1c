"""What an ONNX backend builds from. Its weights are those of the graph, so they cost no space."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def onnx_file(source: dict[str, Any]) -> Iterator[Path]:
    import onnx  # a TensorRT engine that fits this machine loads without it

    from blade_opt.backends.onnx.model import OnnxModel

    model = OnnxModel(onnx.ModelProto.FromString(source["graph"]), source["weights"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield model.write(Path(folder, "engine.onnx"))
