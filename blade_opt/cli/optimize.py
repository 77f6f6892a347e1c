"""`blade-opt optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from blade_opt.api import optimize, report
from blade_opt.cli.common import ConfigFile, Inputs, Model
from blade_opt.cli.loading import load_model, load_samples
from blade_opt.errors import BladeError
from blade_opt.generation.api import optimize_generation
from blade_opt.saving.api import save
from blade_opt.saving.modules import needs_module


def command(
    model: Model,
    inputs: Inputs,
    out: Annotated[Path, typer.Option(help="The file to write, for blade_opt.load.")],
    config: ConfigFile = None,
    generation: Annotated[
        bool, typer.Option("--generation", help="Optimize a T5's or BART's generate.")
    ] = False,
) -> None:
    """Optimize a model on its samples, save it, and print the report."""
    if out.is_dir() or not out.parent.is_dir():  # better now than after minutes of building
        raise BladeError(f"--out must name a file in a folder that exists, not {out}.")
    run = optimize_generation if generation else optimize
    fast = run(load_model(model), load_samples(inputs), config)
    save(fast, out)
    print(report(fast))
    print(f"Saved {out}.")
    if cause := needs_module(fast):
        print(f"{cause}, so load it as blade_opt.load(path, module=...).")
