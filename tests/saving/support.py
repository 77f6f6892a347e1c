"""Saving and loading in one step, here or in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import blade_opt
from tests.support import Net


def mlp():
    return Net(lambda self, x: self.b(self.a(x).relu()))


def batches(device="cpu"):
    return [torch.randn(size, 8, device=device) for size in (2, 6)]


def reloaded(fast, folder, **options):
    blade_opt.save(fast, folder / "model.blade")
    return blade_opt.load(folder / "model.blade", **options)


def run_python(code, folder, **environment):
    """In a process that can import blade_opt, but not the tests."""
    library = folder / "library"
    if not library.exists():
        library.mkdir()
        (library / "blade_opt").symlink_to(Path(blade_opt.__file__).parent)
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    outside = [each for each in others if not Path(each, "tests", "saving").exists()]
    paths = os.pathsep.join([str(library), *map(os.path.abspath, outside)])
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        timeout=200,
    )
