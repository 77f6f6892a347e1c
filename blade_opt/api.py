"""The functions that users call."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from blade_opt.config import ConfigLike, resolve_config
from blade_opt.debug.report import Report
from blade_opt.errors import CompilationError
from blade_opt.pipeline import optimize as pipeline
from blade_opt.runtime.module import session_of
from blade_opt.shape_infer.made_up import MadeUp


def optimize(
    module: nn.Module, sample_inputs: Any = None, config: ConfigLike = None, **options: Any
) -> Any:
    """A faster module that gives the same answers as `module`, which is left as it is.

    `sample_inputs` is one real call or many. `config` is a `Config`, a mapping or the path of a
    YAML file, and keyword options override it.
    """
    resolved = resolve_config(config, options)
    fast = pipeline.run(module, sample_inputs, resolved)
    plan = session_of(fast).plan
    if resolved.dump_dir is not None:
        Report(plan).write(resolved.dump_dir)
    if resolved.require_full_compilation and plan.fallbacks:
        causes = "\n".join(f"  {each}" for each in dict.fromkeys(map(str, plan.fallbacks)))
        raise CompilationError(f"require_full_compilation is set, but:\n{causes}")
    return fast


def warmup(fast: Any, sample_inputs: Any = None) -> None:
    """Compiles and captures now for the hot shapes, and for those of any calls given.

    The given calls really run, so they advance a module that has state.
    """
    session = session_of(fast)
    session.warm_up()
    if sample_inputs is not None:
        with session.graphs.warming() if session.graphs else nullcontext(), torch.no_grad():
            for sample in MadeUp(session.device).expand(sample_inputs):
                fast(*sample.args, **sample.kwargs)


def report(fast: Any) -> Report:
    """What runs where, at which shapes, and why. Print it, or call `to_dict()`."""
    return Report(session_of(fast).plan)
