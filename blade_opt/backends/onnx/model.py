"""Cleaning up a converted cluster and writing it to disk, where size is no limit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import fx

from blade_opt.backends.onnx.convert import Converter
from blade_opt.backends.onnx.dialect import ConversionError, Dialect
from blade_opt.backends.onnx.ops import onnx_dtype

_MAX_INLINE_BYTES = 1024  # shape inference reads small constants, and only inline ones
_ALIGNMENT = 4096
_OPTIONAL_OUTPUTS = {"Attention", "BatchNormalization", "Dropout", "LayerNormalization", "MaxPool"}
_GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # renamed in opset 20


@dataclass
class OnnxModel:
    proto: onnx.ModelProto  # without the weights
    weights: dict[str, torch.Tensor]

    @contextmanager
    def on_disk(self, name: str, kept_in: Path | None = None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield self.write(Path(kept_in or folder, f"{name}.onnx"))

    def write(self, path: Path) -> Path:
        """Writes the graph to `path`, and large weights to a file beside it."""
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        data = path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for name, weight in self.weights.items():
                tensor = model.graph.initializer.add(
                    name=name, dims=weight.shape, data_type=onnx_dtype(weight.dtype)
                )
                raw = weight.contiguous().cpu().reshape(-1).view(torch.uint8).numpy()
                if raw.nbytes <= _MAX_INLINE_BYTES:
                    tensor.raw_data = raw.tobytes()
                    continue
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"location": data.name, "offset": file.tell(), "length": raw.nbytes}
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, item in place.items():
                    tensor.external_data.add(key=key, value=str(item))
                file.write(raw.data)
        path.write_bytes(model.SerializeToString())
        return path


def to_onnx(graph: fx.Graph, dialect: Dialect) -> OnnxModel:
    """Raises ConversionError."""
    converter = Converter(dialect)
    model = converter.convert(graph)
    for function in model.functions.values():
        function.opset_imports[""] = dialect.opset
    InlinePass()(model)
    _name_cast_types(model.graph)
    surgeon = gs.import_onnx(ir.serde.serialize_model(model))
    _bypass_identities(surgeon)
    surgeon.cleanup().toposort()
    for node in surgeon.nodes:
        while node.op in _OPTIONAL_OUTPUTS and not node.outputs[-1].outputs:
            node.outputs.pop()
        if node.op in dialect.banned_ops:
            raise ConversionError(f"its ONNX form needs {node.op}")
        if node.attrs.get("value_ints") == []:  # an empty attribute would lose its type
            node.attrs = {"value": gs.Constant("", np.empty(0, np.int64))}
        if node.op == "GridSample":
            node.attrs["mode"] = _GRID_SAMPLE_MODES.get(node.attrs["mode"], node.attrs["mode"])
    _fold_assembled_constants(surgeon)
    surgeon.cleanup()
    used = {tensor.name for tensor in surgeon.inputs if tensor.outputs}
    try:
        proto = gs.export_onnx(surgeon, ir_version=10)
    except (ValueError, TypeError) as error:
        raise ConversionError(f"its ONNX form cannot be written: {error}") from error
    inputs = [each for each in proto.graph.input if each.name not in converter.weights]
    del proto.graph.input[:], proto.graph.value_info[:]
    proto.graph.input.extend(inputs)
    return OnnxModel(proto, {name: w for name, w in converter.weights.items() if name in used})


def _name_cast_types(graph: ir.Graph) -> None:
    """A constant cast like an activation is no constant to a backend, which then fuses nothing."""
    for node in graph:
        like = node.inputs[1] if node.op_type == "CastLike" else None
        if like is not None and like.dtype is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", like.dtype)


def _fold_assembled_constants(graph: gs.Graph) -> None:
    """TensorRT wants axes as constants, where the op library assembles them from pieces."""
    known: dict[str, np.ndarray] = {}
    for node in graph.nodes:
        given: list[Any] = [known.get(tensor.name) for tensor in node.inputs]
        if node.op == "Constant":
            [held] = node.attrs.values()
            known[node.outputs[0].name] = np.asarray(getattr(held, "values", held))
        elif node.op in ("Concat", "Reshape") and all(
            each is not None and each.dtype == np.int64 and each.ndim < 2 for each in given
        ):
            flat = np.concatenate(given) if node.op == "Concat" else given[0].reshape(given[1])
            known[node.outputs[0].name] = flat
            node.op, node.inputs, node.attrs = "Constant", [], {"value": gs.Constant("", flat)}


def _bypass_identities(graph: gs.Graph) -> None:
    outputs = {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        if node.op == "Identity" and node.outputs[0].name not in outputs:
            for reader in list(node.outputs[0].outputs):
                for index, tensor in enumerate(reader.inputs):
                    if tensor is node.outputs[0]:
                        reader.inputs[index] = node.inputs[0]
