"""The forms that `sample_inputs` may take, as a stream of calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from blade_opt.calls import Call
from blade_opt.errors import BladeError, SampleError, suggest, summarize


class Sample:
    """One call, with positional and keyword arguments together."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def run(self, function: Callable[..., Any], index: int) -> Any:
        try:
            return function(*self.args, **self.kwargs)
        except BladeError:
            raise
        except Exception as error:  # the user's code
            cause = summarize(error)
            raise SampleError(f"Sample {index} makes the module raise {cause}") from error


def _as_sample(given: Any) -> Sample:
    if isinstance(given, Sample):
        return given
    if isinstance(given, tuple | list):
        return Sample(*given)
    if isinstance(given, Mapping):
        return Sample(**given)
    return Sample(given)


def each_sample(sample_inputs: Any) -> Iterator[Sample]:
    """Reads `sample_inputs` once, one call at a time."""
    if sample_inputs is None or isinstance(sample_inputs, str | bytes):
        raise SampleError(f"sample_inputs must be one call or many, not {sample_inputs!r}.")
    one = isinstance(sample_inputs, torch.Tensor | tuple | Mapping)
    many = not one and isinstance(sample_inputs, Iterable | torch.utils.data.Dataset)
    index = -1
    for index, given in enumerate(sample_inputs if many else [sample_inputs]):
        if isinstance(given, Mapping) and not all(isinstance(key, str) for key in given):
            raise SampleError(
                f"Sample {index} is a mapping, so its keys must be parameter names. "
                "To pass it as one argument, write (mapping,)."
            )
        yield _as_sample(given)
    if index < 0:
        raise SampleError("No samples: sample_inputs is empty. Give at least one real call.")


def each_call(sample_inputs: Any, signature: inspect.Signature) -> Iterator[Call]:
    for index, sample in enumerate(each_sample(sample_inputs)):
        try:
            yield Call.bind(signature, sample.args, sample.kwargs)
        except TypeError as error:
            raise SampleError(_misfit(index, sample, signature, error)) from error


def _misfit(index: int, sample: Sample, signature: inspect.Signature, error: TypeError) -> str:
    names = list(signature.parameters)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    unknown = [] if takes_any else [name for name in sample.kwargs if name not in names]
    if unknown:
        cause = f"unknown input {unknown[0]!r}. {suggest(unknown[0], names)}"
    else:
        cause = f"{error}. A tuple is one call's arguments; a list is many calls."
    return f"Sample {index} does not fit forward({', '.join(names)}): {cause}"


def check_devices(index: int, call: Call, home: torch.device | None) -> torch.device:
    """The device that the call runs on. Beside a GPU, some inputs may stay on the CPU."""
    placed = {n: t.device for n, t in zip(call.names, call.leaves) if isinstance(t, torch.Tensor)}
    if home is None:
        home = next((d for d in placed.values() if d.type != "cpu"), torch.device("cpu"))
    for name, device in placed.items():
        if device != home and device.type != "cpu":
            raise SampleError(
                f"Sample {index} mixes devices: {name} is on {device}, the rest on {home}."
            )
    if home.type not in ("cpu", "cuda"):
        raise SampleError(f"Sample {index} runs on {home}; blade_opt needs a CPU or CUDA device.")
    return home
