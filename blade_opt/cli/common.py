"""What the commands share: their common arguments, and errors as one message."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from blade_opt.errors import BladeError

Model = Annotated[
    str,
    typer.Argument(
        help="A TorchScript file, a .pt2 file, a saved file, or package.module:factory."
    ),
]
Inputs = Annotated[Path, typer.Option(help="torch.save of what sample_inputs takes.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML file of options.")]


def new_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )


def run_app(app: typer.Typer) -> None:
    try:
        app()
    except BladeError as error:
        sys.exit(f"Error: {error}")
