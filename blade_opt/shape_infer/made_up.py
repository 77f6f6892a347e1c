"""`Input`: a shape that stands for a tensor in a sample, for users who have no data at hand."""

import inspect
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from blade_opt.calls import Call
from blade_opt.config import Shape, ShapeOverride, checked_shape
from blade_opt.errors import SampleError
from blade_opt.shape_infer.samples import Sample, each_sample
from blade_opt.structure import Structure, split, unflatten


class Input:
    """A tensor of one `shape`, or of any from `min_shape` to `max_shape`, with made-up values.

    Values are drawn evenly from `value_range`, which includes its low end and not its high one.
    Integers need it; floats are otherwise normal. `device` defaults to the module's.
    """

    __slots__ = (
        "device",
        "dtype",
        "max",
        "min",
        "opt",
        "value_range",
    )  # so `split` leaves it whole

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        value_range: tuple[float, float] | None = None,
        device: torch.device | str | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise SampleError(
                f"Input has no argument {next(iter(unknown))!r}. It takes shape, min_shape, "
                "opt_shape, max_shape, dtype, value_range (for tensor_domain) and device."
            )
        ends = {"min_shape": min_shape, "opt_shape": opt_shape, "max_shape": max_shape}
        if {each is None for each in ends.values()} != {shape is not None}:
            raise SampleError("Input takes shape, or all of min_shape, opt_shape and max_shape.")
        given = ends.items() if shape is None else [("shape", shape)] * 3
        self.min, self.opt, self.max = (checked_shape(f"Input's {k}", v) for k, v in given)
        if not len(self.min) == len(self.opt) == len(self.max) or any(
            not low <= usual <= high for low, usual, high in zip(self.min, self.opt, self.max)
        ):
            raise SampleError(
                f"Input needs min_shape <= opt_shape <= max_shape, all of one rank, "
                f"not {list(self.min)}, {list(self.opt)}, {list(self.max)}."
            )
        if not isinstance(dtype, torch.dtype):
            raise SampleError(f"Input's dtype must be a torch.dtype, not {reprlib.repr(dtype)}.")
        self.dtype, self.device = dtype, device
        self.value_range = _checked_range(value_range, dtype)

    def tensor(self, shape: Shape, device: torch.device, random: torch.Generator) -> torch.Tensor:
        if self.value_range is None:
            values = torch.randn(shape, generator=random)
        elif _is_whole(self.dtype):
            values = torch.randint(*self.value_range, shape, generator=random)
        else:
            values = torch.empty(shape).uniform_(*self.value_range, generator=random)
        return values.to(self.device or device, self.dtype)


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _checked_range(given: Any, dtype: torch.dtype) -> tuple[Any, Any] | None:
    if given is None and dtype == torch.bool:
        return 0, 2
    if given is None and _is_whole(dtype):
        raise SampleError(
            f"An Input of {dtype} needs value_range=(low, high), such as (0, vocabulary size): "
            "other integers would overrun the tables that they index."
        )
    if given is None:
        return None
    kinds = (int,) if _is_whole(dtype) else (int, float)
    pair = isinstance(given, tuple | list) and len(given) == 2
    if not pair or any(type(end) not in kinds for end in given) or not given[0] < given[1]:
        raise SampleError(
            f"Input's value_range must be (low, high) in {dtype}, with low below high, "
            f"not {reprlib.repr(given)}."
        )
    return given[0], given[1]


class MadeUp:
    """Turns each sample that holds an `Input` into calls at its smallest, usual and largest."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device or torch.device("cpu")
        self._random = torch.Generator().manual_seed(0)
        self.templates: list[Sample] = []
        self.saw_real = False

    def expand(self, sample_inputs: Any) -> Iterator[Sample]:
        for sample in each_sample(sample_inputs):
            found: list[Input] = []
            _replaced(split((sample.args, sample.kwargs))[0], found.append)
            if not found:
                self.saw_real = True
                yield sample
                continue
            self.templates.append(sample)
            varies = any(each.min != each.max for each in found)
            yield from (
                self._at(sample, end) for end in ("opt", "min", "max")[: 3 if varies else 1]
            )

    def _at(self, sample: Sample, end: str) -> Sample:
        return _filled(sample, lambda e: e.tensor(getattr(e, end), self._device, self._random))

    def ranges(self, signature: inspect.Signature) -> tuple[dict[str, ShapeOverride], ...]:
        """What the `shapes` option would say of the same inputs."""
        entries = [_entry(template, signature) for template in self.templates]
        if entries and self.saw_real:  # an entry with no bounds takes those of all samples
            entries.append(dict.fromkeys(entries[0], ShapeOverride()))
        return tuple(entries)


def _entry(template: Sample, signature: inspect.Signature) -> dict[str, ShapeOverride]:
    marks: dict[torch.Tensor, ShapeOverride] = {}

    def mark(each: Input) -> torch.Tensor:
        marks[tensor := torch.empty(0)] = ShapeOverride(each.min, (each.opt,), each.max)
        return tensor

    marked = _filled(template, mark)
    call = Call.bind(signature, marked.args, marked.kwargs)
    return {name: marks[leaf] for name, leaf in zip(call.names, call.leaves) if leaf in marks}


def _filled(sample: Sample, fill: Callable[[Input], Any]) -> Sample:
    structure, leaves = split((sample.args, sample.kwargs))
    args, kwargs = unflatten(_replaced(structure, fill), iter(leaves))
    return Sample(*args, **kwargs)


def _replaced(structure: Structure, fill: Callable[[Input], Any]) -> Structure:
    if structure[:2] == ("opaque", Input):
        return ("literal", torch.Tensor, fill(unflatten(structure, iter(()))))
    if len(structure) < 4:
        return structure
    return (*structure[:3], tuple(_replaced(child, fill) for child in structure[3]))
