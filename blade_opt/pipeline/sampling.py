"""Streaming the samples through the module, and refusing what cannot be optimized."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from blade_opt.calls import Call
from blade_opt.capture.snapshot import snapshot
from blade_opt.capture.state import same_randomness
from blade_opt.compare import compare
from blade_opt.errors import BladeError, SampleError, summarize
from blade_opt.pipeline.running import Runner
from blade_opt.shape_infer.observed import Observed
from blade_opt.shape_infer.samples import check_devices, each_call

_TRAINING = "The module is in training mode, and {}. Call module.eval() before optimizing."


def device_of(module: nn.Module) -> torch.device | None:
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    accelerators = sorted({d for d in devices if d.type != "cpu"}, key=str)
    if len(accelerators) > 1:
        listed = ", ".join(map(str, accelerators))
        raise BladeError(f"The module mixes devices ({listed}). Optimize each part on its own.")
    return next(iter(accelerators or devices), None)


def observe(
    given: nn.Module, runner: Runner, signature: inspect.Signature, sample_inputs: Any
) -> Observed:
    """Runs each sample once, and settles `runner.device`."""
    observed = Observed()
    for index, call in enumerate(each_call(sample_inputs, signature)):
        runner.device = check_devices(index, call, runner.device)
        if index == 0:
            _refuse_training_mode(given, call, runner.device)
        watch, working = runner.state.watch(), call.copy()
        try:
            with runner.state.preserved(runner.device, learn=True), watch:
                working.apply(runner.function)
        except Exception as error:  # the user's code
            raise SampleError(_raised(index, call, runner.device, error)) from error
        observed.add(call, watch)
    return observed


def _raised(index: int, call: Call, device: torch.device, error: Exception) -> str:
    tensors = {n: t for n, t in zip(call.names, call.leaves) if isinstance(t, torch.Tensor)}
    strays = [name for name, tensor in tensors.items() if tensor.device != device]
    hint = f" It mixes devices: {strays[0]} is on the CPU, the rest on {device}." if strays else ""
    return f"Sample {index} makes the module raise {summarize(error)}{hint}"


def _refuse_training_mode(module: nn.Module, call: Call, device: torch.device) -> None:
    if not any(getattr(each, "training", False) for each in module.modules()):
        return

    def run(prepare: Callable[[nn.Module], nn.Module]) -> Any:
        with same_randomness(device):
            return call.copy().apply(prepare(snapshot(module)))

    try:
        expected = run(nn.Module.eval)
    except Exception:  # the sample is at fault, and the run that follows says so
        return
    try:
        actual = run(lambda same: same)
    except Exception as error:  # the user's code
        raise BladeError(_TRAINING.format(f"in it raises {summarize(error)}")) from error
    if compare(actual, expected).problem:
        raise BladeError(_TRAINING.format("its result depends on that"))
