"""What compiled code depends on, so that a load and the cache can tell whether it fits."""

import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from blade_opt.saving.archive import digest

_PACKAGE = Path(__file__).parents[1]


@cache
def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def source_digest(folder: str = "") -> str:
    """Of blade_opt's own code, which can change without a new version number."""
    files = sorted((_PACKAGE / folder).rglob("*.py"))
    return digest(b"".join(file.read_bytes() for file in files))[:12]


def describe_machine(device: torch.device) -> dict[str, str | None]:
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "processor": processor,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "triton": version_of("triton"),
        "kernels": source_digest("kernels"),
    }
