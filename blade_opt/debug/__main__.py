"""`python -m blade_opt.debug`."""

from pathlib import Path
from typing import Annotated

import typer

import blade_opt
from blade_opt.cli.common import ConfigFile, Inputs, Model, new_app, run_app
from blade_opt.cli.loading import load_model, load_samples

app = new_app("See what blade_opt does with a model, and why.")
app.callback()(lambda: None)


@app.command()
def dump(
    model: Model,
    inputs: Inputs,
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    config: ConfigFile = None,
) -> None:
    """Optimize a model, and write the report and each cluster's ONNX."""
    fast = blade_opt.optimize(load_model(model), load_samples(inputs), config, dump_dir=out)
    print(blade_opt.report(fast))


if __name__ == "__main__":
    run_app(app)
