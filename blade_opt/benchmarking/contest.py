"""Preparing rivals on the same calls, and timing them in one run."""

import copy
import gc
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import blade_opt
from blade_opt.benchmarking.peers import Function, Prepare
from blade_opt.compare import relative_error
from blade_opt.errors import summarize
from blade_opt.ir.nodes import tensors_in
from blade_opt.shape_infer.samples import Sample
from blade_opt.timing import Schedule, percentile, race

_WARM_PASSES = 3
ErrorMeasure = Callable[[Any, Any], float]


@dataclass
class Result:
    name: str
    p50: float | None = None  # milliseconds
    p99: float | None = None
    error: float | None = None  # against eager
    seconds_to_prepare: float | None = None  # up to the end of the first pass
    megabytes: float | None = None  # peak GPU memory, apart from the user's own module
    failure: str | None = None


def largest_error(actual: Any, expected: Any) -> float:
    pairs = list(zip(tensors_in(actual), tensors_in(expected)))
    return max(relative_error(a, e) if a.shape == e.shape else float("inf") for a, e in pairs)


def ours(config: Any = None, **options: Any) -> Prepare:
    def prepare(module: nn.Module, calls: Sequence[Sample]) -> Function:
        return blade_opt.optimize(module, list(calls), config, **options)

    return prepare


class Contest:
    """With `whole_pass`, one timing covers all calls; otherwise each timing is the next call."""

    def __init__(
        self,
        module: nn.Module,
        calls: Sequence[Sample],
        device: torch.device,
        whole_pass: bool = False,
        error: ErrorMeasure = largest_error,
    ) -> None:
        self.module, self.calls, self.device = module, calls, device
        self._whole_pass, self._error = whole_pass, error
        self.functions: dict[str, Function] = {}
        self.results: dict[str, Result] = {}
        with torch.no_grad():  # also loads the libraries that every rival shares
            self._expected = self.run_calls(module, calls[-1:])

    @torch.no_grad()
    def enter(self, name: str, prepare: Prepare) -> None:
        result = self.results[name] = Result(name)
        before, module = self._megabytes_held(), copy.deepcopy(self.module)
        start = time.perf_counter()
        try:
            function = prepare(module, self.calls)
            del module
            self.run_calls(function, self.calls)
            result.seconds_to_prepare = time.perf_counter() - start
            self._megabytes_held()
            for _ in range(_WARM_PASSES):
                actual = self.run_calls(function, self.calls)
            result.error = self._error(actual, self._expected)
        except blade_opt.BladeError:
            raise
        except Exception as error:  # a peer may fail on a model in any way
            result.failure = summarize(error)
            return
        if before is not None:
            passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            result.megabytes = (self._megabytes_held() or 0) - before + passing / 2**20
        self.functions[name] = function

    def _megabytes_held(self) -> float | None:
        """As the driver counts it, since engines allocate outside Torch. Needs nvidia-ml-py."""
        if self.device.type != "cuda":
            return None
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        found = re.search(
            rf"process\s+{os.getpid()} uses\s+([\d.]+) MB", torch.cuda.list_gpu_processes()
        )
        return float(found[1]) if found else None

    def run_calls(self, function: Function, calls: Sequence[Sample]) -> Any:
        for call in calls:
            output = function(*call.args, **call.kwargs)
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        return output

    def _timed(self, function: Function) -> Callable[[], object]:
        if self._whole_pass:
            return lambda: self.run_calls(function, self.calls)
        turns = itertools.cycle([(call.args, call.kwargs) for call in self.calls])

        def next_call() -> object:
            args, kwargs = next(turns)
            return function(*args, **kwargs)

        return next_call

    @torch.no_grad()
    def run(self, schedule: Schedule) -> list[Result]:
        rivals = {name: self._timed(function) for name, function in self.functions.items()}
        for name, timings in race(rivals, self.device, schedule).items():
            self.results[name].p50, self.results[name].p99 = (
                percentile(timings, p) for p in (50, 99)
            )
        return list(self.results.values())


def table(results: Sequence[Result]) -> str:
    """As Markdown, which also reads well in a terminal."""

    def cell(number: float | None, form: str) -> str:
        return "" if number is None else format(number, form)

    rows = [["", "p50 ms", "p99 ms", "Error", "Prepare s", "Peak MB"]]
    rows += [
        [
            *(
                each.name,
                "failed" if each.failure else cell(each.p50, ".3g"),
                cell(each.p99, ".3g"),
            ),
            *(
                cell(each.error, ".1e"),
                cell(each.seconds_to_prepare, ".1f"),
                cell(each.megabytes, ".0f"),
            ),
        ]
        for each in results
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    failures = [f"\n{each.name} failed: {each.failure}" for each in results if each.failure]
    return "\n".join(lines + failures)
