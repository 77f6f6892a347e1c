"""`dump` and `profile`, for Python and the command line alike."""

import copy
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from blade_opt.config import ConfigLike, resolve_config
from blade_opt.debug.costs import ProfileTable
from blade_opt.debug.report import Report
from blade_opt.errors import BladeError
from blade_opt.pipeline import optimize as pipeline
from blade_opt.runtime.module import SESSION_ATTRIBUTE, session_of
from blade_opt.runtime.profiling import measure
from blade_opt.shape_infer.made_up import MadeUp


def is_optimized(model: Any) -> bool:
    return SESSION_ATTRIBUTE in getattr(model, "__dict__", {})


def dump(
    model: Any,
    sample_inputs: Any,
    out: str | PathLike[str],
    config: ConfigLike = None,
    dry_run: bool = False,
) -> Report:
    """Optimizes `model` and writes a dump. One that is optimized already is dumped as it is."""
    if not is_optimized(model):
        resolved = resolve_config(config, {"dump_dir": out})
        plan = session_of(pipeline.run(model, sample_inputs, resolved, dry_run)).plan
    elif config is not None or dry_run:
        raise BladeError("The model is optimized already, so it takes no config and no dry run.")
    else:
        plan = session_of(model).plan
        if sample_inputs is not None:
            plan = replace(plan, profile=profile(model, sample_inputs).profile)
    report = Report(plan)
    report.write(out)
    return report


def profile(fast: Any, sample_inputs: Any, rounds: int = 10) -> ProfileTable:
    """The time per cluster and per fallback. The calls really run, so they advance any state."""
    session = session_of(fast)
    samples = enumerate(MadeUp(session.device).expand(sample_inputs))
    calls = [partial(sample.run, fast, index) for index, sample in copy.deepcopy(list(samples))]
    return ProfileTable(session.plan, measure(session, calls, rounds))
