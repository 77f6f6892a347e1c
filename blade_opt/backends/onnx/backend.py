"""What the backends that read ONNX have in common."""

from abc import abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from blade_opt.backends.base import Backend, BuildError, Job
from blade_opt.backends.onnx.dialect import ConversionError, Dialect
from blade_opt.backends.onnx.model import OnnxModel, to_onnx
from blade_opt.ir.nodes import is_constant, tensors_in, value
from blade_opt.passes.partition import can_take_scalars, extract_alone
from blade_opt.runtime.engine import Engine

_MAX_RANK = 8
_SMALL = 64  # elements; the value of a constant this small may decide how its op converts


class OnnxBackend(Backend):
    dialect: Dialect

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._verdicts: dict[Hashable, str | None] = {}

    @abstractmethod
    def parse(self, path: Path) -> None:
        """Asks the backend's own parser about a model. Raises BuildError with its answer."""

    @abstractmethod
    def build_model(self, path: Path, job: Job) -> Engine:
        """Raises BuildError."""

    def refusal(self, node: fx.Node) -> str | None:
        for fake in tensors_in(value([node, *node.all_input_nodes])):
            if fake.dtype not in self.dialect.dtypes:
                return f"{self.name} has no {fake.dtype}"
            if fake.dim() > _MAX_RANK:
                return f"it has a tensor of rank above {_MAX_RANK}"
        if not can_take_scalars(node):
            return "it takes a scalar that is known only at run time"
        if cause := self.dialect.refusal(node):  # may depend on sizes, unlike the signature
            return cause
        key = _signature(node)
        if key not in self._verdicts:
            self._verdicts[key] = self._ask(node)
        return self._verdicts[key]

    def _ask(self, node: fx.Node) -> str | None:
        try:
            model = self.convert(extract_alone(node, self.device).graph)
            with model.on_disk("op") as path:
                self.parse(path)
        except BuildError as error:
            return str(error)
        return None

    def convert(self, graph: fx.Graph) -> OnnxModel:
        try:
            return to_onnx(graph, self.dialect)
        except ConversionError as error:
            raise BuildError(str(error)) from error

    def build(self, job: Job) -> Engine:
        model = self.convert(job.graph)
        with model.on_disk(job.name, job.dump) as path:
            return with_source(self.build_model(path, job), model, job)


def with_source(engine: Engine, model: OnnxModel, job: Job) -> Engine:
    graph = model.proto.SerializeToString()
    engine.source = {"graph": graph, "weights": model.weights, "tf32": job.allows_tf32}
    return engine


def _signature(node: fx.Node) -> Hashable:
    """Equal for nodes that convert alike, such as the same layer in each block of a model."""

    def describe(given: fx.Node) -> Any:
        fakes = tensors_in(value(given))
        if is_constant(given) and not fakes[0].is_floating_point() and fakes[0].numel() <= _SMALL:
            return given.meta["tensor"].tolist()
        return is_constant(given), [(fake.dtype, fake.dim()) for fake in fakes]

    return node.target, repr(map_arg((node.args, node.kwargs, node), describe))
