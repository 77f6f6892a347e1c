"""`blade-opt triton`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from blade_opt.api import optimize
from blade_opt.cli.common import ConfigFile, Model
from blade_opt.cli.loading import load_model, load_samples
from blade_opt.errors import BladeError
from blade_opt.factories import make_model
from blade_opt.saving.api import load
from blade_opt.saving.archive import is_saved_file
from blade_opt.serving.export import export_triton


def command(
    model: Model,
    out: Annotated[Path, Option("--out", "--repository", help="The model repository.")],
    name: Annotated[str, Option(help="The model's name in Triton.")],
    inputs: Annotated[
        Path | None, Option(help="Samples: to optimize on, or for a saved file to warm up with.")
    ] = None,
    config: ConfigFile = None,
    version: Annotated[int | None, Option(help="By default, the next one.")] = None,
    batching: Annotated[
        bool, Option("--batching", help="Rows are independent, so requests may share a call.")
    ] = False,
    instances: Annotated[int, Option(help="Copies of the model on each GPU.")] = 1,
    queue_delay_ms: Annotated[float, Option(help="How long a request waits for others.")] = 2.0,
    module: Annotated[
        str | None, Option(help="package.module:factory, if the model needs its own Python.")
    ] = None,
    num_beams: Annotated[int | None, Option(help="For requests that give none.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="For requests that give none.")] = None,
) -> None:
    """Write a model repository for Triton Inference Server."""
    samples = load_samples(inputs) if inputs else None
    if Path(model).is_file() and is_saved_file(Path(model)):
        if config is not None:
            raise BladeError(f"{model} is optimized already, so --config does not apply.")
        fast = load(model, module=make_model(module) if module else None)
    else:
        loaded = load_model(model)
        if samples is None:
            raise BladeError(f"{model} is not optimized yet, so give its samples as --inputs.")
        fast = optimize(loaded, samples, config)
    given = {"num_beams": num_beams, "max_new_tokens": max_new_tokens}
    folder = export_triton(
        fast,
        out,
        name,
        version=version,
        batching=batching,
        instances=instances,
        queue_delay_ms=queue_delay_ms,
        generate={key: value for key, value in given.items() if value is not None} or None,
        module=module,
        sample_inputs=samples,
    )
    print(f"Wrote {folder}.")
