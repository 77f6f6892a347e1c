"""Defining an op with several implementations, of which measurement picks one per size."""

import importlib
import importlib.util
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_library = torch.library.Library("blade_opt", "FRAGMENT")
Implementation = Callable[..., Any]

# For each problem, as `Tunable.problem` names it: the fastest implementation at each timed size.
CHOICES: dict[str, dict[int, int]] = {}
TUNABLES: dict[Any, "Tunable"] = {}


class _Tuning(threading.local):
    active = False  # an implementation may then decline with NotImplementedError
    note: Callable[["Tunable", tuple[str, int], tuple[Any, ...]], None] | None = None

    @contextmanager
    def trying(self) -> Iterator[None]:
        self.active = True
        try:
            yield
        finally:
            self.active = False


tuning = _Tuning()


def define(schema: str, implementation: Implementation, fake: Implementation) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"blade_opt::{name}", fake, lib=_library)
    return getattr(torch.ops.blade_opt, name).default


@dataclass
class Tunable:
    """`implementations[0]` is plain Torch: the reference, and the choice until one is timed."""

    implementations: Sequence[Implementation]
    # From the arguments: what fixes the kernels, and the size that varies. None if only the
    # reference applies.
    problem: Callable[..., tuple[str, int] | None]
    by_rows: tuple[int, ...] = ()  # if the size counts rows, the arguments that have those

    def with_fewer_rows(self, args: tuple[Any, ...], rows: int) -> tuple[Any, ...]:
        return tuple(
            each.reshape(-1, each.shape[-1])[:rows]
            if index in self.by_rows and each is not None
            else each
            for index, each in enumerate(args)
        )

    def __call__(self, *args: Any) -> Any:
        problem = self.problem(*args)
        if problem and tuning.note:  # the reference may call other ops, to be tuned before it
            made = self.implementations[0](*args)
            tuning.note(self, problem, args)
            return made
        timed = CHOICES.get(problem[0]) if problem else None
        if not problem or not timed:
            return self.implementations[0](*args)
        size = problem[1]
        nearest = size if size in timed else min(timed, key=lambda at: abs(math.log(at / size)))
        return self.implementations[timed[nearest]](*args)

    def define(self, schema: str, fake: Implementation) -> Any:
        op = define(schema, self.__call__, fake)
        TUNABLES[op] = self
        return op


@cache
def has_triton(device: torch.device) -> bool:
    usable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return usable and importlib.util.find_spec("triton") is not None


@cache
def is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def suits_triton(*tensors: torch.Tensor) -> bool:
    """The kernels index with 32 bits."""
    return has_triton(tensors[0].device) and all(0 < t.numel() < 1 << 30 for t in tensors)


@cache
def triton_module(name: str) -> Any:
    return importlib.import_module(f"blade_opt.kernels.triton.{name}")
