"""`blade-opt bench`."""

from typing import Annotated

import torch
import typer

from blade_opt.benchmarking.contest import Contest, ours, table
from blade_opt.benchmarking.peers import peers_on
from blade_opt.cli.common import ConfigFile, Inputs, Model
from blade_opt.cli.loading import load_model, load_samples
from blade_opt.errors import BladeError, suggest
from blade_opt.ir.nodes import tensors_in
from blade_opt.pipeline.progress import quietly
from blade_opt.shape_infer.samples import each_sample
from blade_opt.timing import Schedule


def command(
    model: Model,
    inputs: Inputs,
    config: ConfigFile = None,
    peer: Annotated[list[str] | None, typer.Option(help="Only these peers. Default: all.")] = None,
    iterations: Annotated[int, typer.Option(min=1, help="The fewest timings of each.")] = 10,
    number: Annotated[int, typer.Option(min=1, help="Calls in one timing.")] = 1,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed calls first.")] = 3,
    duration: Annotated[float, typer.Option(min=0, help="The fewest seconds for each.")] = 1.0,
) -> None:
    """Time a model with blade_opt and with its peers, on the samples in turn."""
    module, calls = load_model(model), list(each_sample(load_samples(inputs)))
    given = [*module.parameters(), *tensors_in((calls[0].args, calls[0].kwargs))]
    device = next((tensor.device for tensor in given if tensor.is_cuda), torch.device("cpu"))
    peers = peers_on(device)
    for name in set(peer or ()) - set(peers):
        raise BladeError(f"No peer is named {name!r}. {suggest(name, peers)}")
    contest = Contest(module, calls, device)
    contest.enter("blade_opt", ours(config))
    with quietly():
        for name in peer or peers:
            contest.enter(name, peers[name])
        print(table(contest.run(Schedule(iterations, number, warmup, duration))))
