"""Builds and checks the failed cluster in this folder. Exits with 1 while it still fails."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

import blade_opt
from blade_opt.backends.base import BuildError, Job
from blade_opt.backends.onnx.backend import OnnxBackend
from blade_opt.cli.loading import load_model
from blade_opt.compare import Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.ir.sizes import Range
from blade_opt.pipeline.candidates import load_backend
from blade_opt.runtime.session import Miss


def from_onnx(path: Path, facts: dict[str, Any], inputs: Any, expected: Any) -> str | None:
    backend = load_backend(facts["backend"], torch.device(facts["device"]))
    assert isinstance(backend, OnnxBackend)
    ranges = [Range(*(_tuples(each[k]) for k in ("min", "max", "opt"))) for each in facts["ranges"]]
    graph = torch.fx.Graph()  # an empty one, so TensorRT builds without TF32
    try:
        engine = backend.build_model(path, Job(facts["name"], graph, ranges, inputs))
        for sample, wanted in zip(inputs, expected):
            actual = list(engine(*sample))[: len(wanted)]  # a guard may add an output
            if problem := compare(actual, wanted, Tolerance(**facts["tolerance"])).problem:
                return problem
    except (BuildError, Miss, RuntimeError) as error:
        return summarize(error)
    return None


def from_program(path: Path, facts: dict[str, Any], inputs: Any) -> str | None:
    """The program was exported at the first sample's shapes."""
    options = {"backend": facts["backend"], "tolerance": facts["tolerance"]["given"]}
    fast = blade_opt.optimize(load_model(str(path)), tuple(inputs[0]), options)
    left = blade_opt.report(fast).to_dict()["fallbacks"]
    return "\n".join(f"{each['op']}: {each['reason']}" for each in left) or None


def _tuples(nested: Any) -> Any:
    return tuple(map(_tuples, nested)) if isinstance(nested, list) else nested


def main(folder: Path) -> None:
    facts = json.loads((folder / "cluster.json").read_text(encoding="utf-8"))
    inputs, expected = (torch.load(folder / name) for name in ("inputs.pt", "expected.pt"))
    print(f"Recorded: {facts['failure']}")
    if onnx := next(folder.glob("*.onnx"), None):
        problem = from_onnx(onnx, facts, inputs, expected)
    elif program := next(folder.glob("*.pt2"), None):
        problem = from_program(program, facts, inputs)
    else:
        sys.exit(f"The cluster could not be written as a program: {facts['export']}")
    print(f"Now: {problem or 'it builds, and agrees with Torch'}")
    sys.exit(problem is not None)


if __name__ == "__main__":
    main(Path(__file__).parent)
