"""`python -m blade_opt.debug`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from blade_opt import debug
from blade_opt.cli.common import ConfigFile, Inputs, Model, new_app, run_app
from blade_opt.cli.loading import load_model, load_samples
from blade_opt.config import resolve_config
from blade_opt.debug.tools import is_optimized
from blade_opt.errors import BladeError
from blade_opt.pipeline import optimize as pipeline

app = new_app("See what blade_opt does with a model, and why.")


@app.command()
def dump(
    model: Model,
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    inputs: Annotated[
        Path | None, typer.Option(help="torch.save of the samples. A saved file needs none.")
    ] = None,
    config: ConfigFile = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Plan, but build nothing.")] = False,
) -> None:
    """Write report.html, the ranges as YAML, each pass's graph and each cluster's ONNX."""
    loaded = load_model(model)
    if inputs is None and not is_optimized(loaded):
        raise BladeError("--inputs is missing. Only a file from blade_opt.save needs no samples.")
    print(debug.dump(loaded, inputs and load_samples(inputs), out, config, dry_run))
    print(f"Open {out / 'report.html'}. The folder holds the model's weights and sample data.")


@app.command()
def compare(
    model: Model,
    inputs: Inputs,
    new: Annotated[
        Path | None, typer.Option(help="The calls to check, if not those of --inputs.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Name the first cluster and op that depart from Torch. Exits with 1 if one does."""
    calls = load_samples(new or inputs)
    findings = debug.compare(_optimized(model, inputs, config), calls)
    print(findings)
    raise typer.Exit(findings.departure is not None)


@app.command()
def profile(
    model: Model,
    inputs: Inputs,
    config: ConfigFile = None,
    trace: Annotated[
        Path | None, typer.Option(help="Also write a torch.profiler trace to this file.")
    ] = None,
) -> None:
    """Print the time that each cluster and each op left in Torch takes."""
    if trace is not None and not trace.parent.is_dir():
        raise BladeError(f"--trace: no folder {trace.parent}.")
    fast = _optimized(model, inputs, config)
    with torch.profiler.profile() if trace else nullcontext() as profiler:
        print(debug.profile(fast, load_samples(inputs)))
    if profiler is not None:
        profiler.export_chrome_trace(str(trace))


def _optimized(model: str, inputs: Path, config: Path | None) -> Any:
    loaded = load_model(model)
    if not is_optimized(loaded):
        uncached = {"cache_limit": 0}  # an engine from the cache comes without its graph
        return pipeline.run(
            loaded, load_samples(inputs), resolve_config(config, uncached), debugging=True
        )
    if config is not None:
        raise BladeError(f"{model} is optimized already, so it takes no --config.")
    return loaded


if __name__ == "__main__":
    run_app(app)
