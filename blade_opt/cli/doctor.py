"""`blade-opt doctor`."""

import platform
import warnings
from collections.abc import Iterator

import torch
import typer
from torch import nn

from blade_opt.api import optimize, report
from blade_opt.compare import TF32_TOLERANCE, Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.pipeline.candidates import BY_DEVICE
from blade_opt.saving.cache import default_folder
from blade_opt.saving.machine import version_of
from blade_opt.serving.local import INSTALL_HINT

_REQUIRED = ("blade_opt", "torch", "onnx", "onnxscript", "onnx-graphsurgeon", "onnxruntime")
# Each need, with the packages of which one meets it, and what to do without any.
_OPTIONAL = {
    ("tensorrt", "tensorrt-rtx"): "the tensorrt backend. Install it with: "
    "pip install 'blade_opt[tensorrt]' (or 'blade_opt[tensorrt-rtx]')",
    ("triton",): "the fused and inductor backends on a GPU. It comes with a CUDA build of Torch",
    ("transformers",): "generation. Install it with: pip install 'blade_opt[transformers]'",
    ("nvidia-pytriton",): f"a Triton server without Docker. {INSTALL_HINT}",
}


def command() -> None:
    """Show what is installed, and build and run a small model on each backend."""
    print("Installed", *(f"  {line}" for line in _installed()), "Backends", sep="\n")
    working = False
    for device, backends in BY_DEVICE.items():
        for backend in backends:
            problem = _problem(backend, device)
            working |= problem is None
            print(f"  {backend} on {device}: {problem or 'builds, runs and agrees with Torch'}")
    print(f"Engine cache\n  {default_folder()}")
    raise typer.Exit(0 if working else 1)


def _installed() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for name in _REQUIRED:
        yield f"{name} {version_of(name) or f'is missing. Install it with: pip install {name}'}"
    for names, use in _OPTIONAL.items():
        found = [f"{name} {version_of(name)}" for name in names if version_of(name)]
        yield ", ".join(found) or f"{names[0]} is missing, and is needed only for {use}"
    for index in range(torch.cuda.device_count()):
        yield f"cuda:{index} is {torch.cuda.get_device_name(index)}, CUDA {torch.version.cuda}"


def _problem(backend: str, device: str) -> str | None:
    if device == "cuda" and not torch.cuda.is_available():
        cause = "it sees no GPU" if torch.version.cuda else "this build has no CUDA"
        return f"not usable, since Torch cannot use a GPU: {cause}"
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            model = nn.Sequential(nn.Linear(16, 16), nn.GELU()).eval().to(device)
            sample = torch.randn(4, 16, device=device)
            fast = optimize(model, sample, backend=backend, cache_limit=0)
            wrong = compare(fast(sample), model(sample), Tolerance(TF32_TOLERANCE)).problem
    except Exception as error:  # a broken installation can raise anything, and that is the finding
        return f"not usable: {summarize(error)}"
    found = report(fast).to_dict()
    if not any(cluster["calls"] for cluster in found["clusters"]):
        causes = [*found["notes"], *(each["reason"] for each in found["fallbacks"])]
        return f"not usable: {next(iter(causes), 'no engine ran')}"
    return wrong and f"not usable: {wrong}"
