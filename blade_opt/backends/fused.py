"""Torch's library kernels and ours, after fusion. It compiles no graph, so it takes any shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from blade_opt.backends.base import Backend, BackendUnavailableError, Job
from blade_opt.calls import shapes_of
from blade_opt.ir.nodes import placeholders, value
from blade_opt.ir.program import compile_graph
from blade_opt.kernels.tuning import compile_kernels, tune
from blade_opt.runtime.engine import Engine


def graph_source(job: Job) -> dict[str, Any]:
    """The job's graph, and enough to tune its kernels again without the samples."""
    return {
        "graph": job.graph,
        "dtypes": [fake.dtype for fake in value(placeholders(job.graph))],
        "sampled": list(dict.fromkeys(map(shapes_of, job.samples))),
    }


class FusedEngine(Engine):
    def __init__(self, source: dict[str, Any]) -> None:
        self.source, self._program = source, compile_graph(source["graph"])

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

    def start(self, job: Job) -> Callable[[], Engine]:
        compile_kernels(job.graph, job.samples, self.device)
        return partial(self.build, job)

    def build(self, job: Job) -> Engine:
        tune(job.graph, job.samples, self.device)
        return FusedEngine(graph_source(job))
