"""Torch's library kernels and ours, after fusion. It compiles no graph, so it takes any shape."""

from collections.abc import Sequence

import torch
from torch import fx

from blade_opt.backends.base import Backend, BackendUnavailableError, Job
from blade_opt.ir.program import compile_graph
from blade_opt.kernels.tuning import tune
from blade_opt.runtime.engine import Engine


class FusedEngine(Engine):
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self._program = graph, compile_graph(graph)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._program(*inputs)


class Fused(Backend):
    name = "fused"
    precisions = ("fp16", "bf16", "fp8")
    wants_fusion = True

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise BackendUnavailableError("The fused backend serves modules on a CUDA device only.")
        super().__init__(device)

    def build(self, job: Job) -> Engine:
        tune(job.graph, job.samples, self.device)
        return FusedEngine(job.graph)
