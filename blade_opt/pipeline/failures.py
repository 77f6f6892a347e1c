"""A folder in the dump for each cluster that failed, which reproduces the failure alone."""

import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import torch
from torch import fx, nn

from blade_opt.backends.base import Backend
from blade_opt.compare import Tolerance
from blade_opt.errors import summarize
from blade_opt.ir.nodes import placeholders
from blade_opt.ir.program import compile_graph
from blade_opt.ir.sizes import ranges_of
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.culprits import Failure
from blade_opt.pipeline.pass_log import listing

_README = """\
This cluster failed; cluster.json says how. To see the failure again, run

    python reproduce.py

This folder holds the model's weights and tensors computed from your sample data.
Share it only with people who may see both.
"""


def write_failure(
    dump_dir: Path, name: str, backend: Backend, part: Part, tolerance: Tolerance, failure: Failure
) -> None:
    folder = dump_dir / "failed" / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in dump_dir.glob(f"{name}.onnx*"):
        file.replace(folder / file.name)
    facts = {
        "name": name,
        "backend": backend.name,
        "device": str(part.device),
        "failure": f"{failure[0]}: {failure[1]}",
        "tolerance": asdict(tolerance),
        "ranges": [asdict(each) for each in ranges_of(placeholders(part.graph), part.bounds)],
    }
    if not (folder / f"{name}.onnx").exists():  # conversion failed, or the backend reads no ONNX
        try:
            program = torch.export.export(_Module(part.graph), tuple(part.samples[0]))
            torch.export.save(program, folder / f"{name}.pt2")
        except Exception as error:  # export raises all sorts, and a dump must not end `optimize`
            facts["export"] = summarize(error)
    torch.save(_copies(part.samples), folder / "inputs.pt")
    torch.save(_copies(part.run_on_samples()), folder / "expected.pt")
    texts = {
        "cluster.json": json.dumps(facts, indent=1),
        "graph.txt": listing(part.graph),
        "README.txt": _README,
        "reproduce.py": (files("blade_opt") / "debug" / "reproduce.py").read_text("utf-8"),
    }
    for file_name, text in texts.items():
        (folder / file_name).write_text(text, encoding="utf-8")


def _copies(calls: list) -> list[list[torch.Tensor]]:
    """A view would be saved with all of its base."""
    return [[tensor.clone() for tensor in tensors] for tensors in calls]


class _Module(nn.Module):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.program = compile_graph(graph)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return list(self.program(*inputs))
