"""The steps of `optimize`, in order."""

import copy
import shutil
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from blade_opt.calls import autocast_as
from blade_opt.capture.pooling import pools_of_any_size
from blade_opt.capture.signature import forward_signature
from blade_opt.capture.snapshot import own_hooks, snapshot
from blade_opt.capture.state import ModuleState, same_randomness
from blade_opt.capture.torchscript import jit
from blade_opt.capture.torchscript.freezing import frozen_copy, restore_attributes
from blade_opt.config import Config
from blade_opt.errors import BladeError, ConfigError, suggest, summarize
from blade_opt.pipeline import describing, finishing
from blade_opt.pipeline.candidates import choose_backends
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.module_route import ModuleRoute, entry_for
from blade_opt.pipeline.progress import Steps, quietly
from blade_opt.pipeline.running import Runner
from blade_opt.pipeline.sampling import device_of, observe
from blade_opt.pipeline.script_route import optimize_script, script_runner
from blade_opt.pipeline.settling import settle_lazy_state
from blade_opt.runtime.module import SESSION_ATTRIBUTE, OptimizedModule
from blade_opt.runtime.profiling import measure
from blade_opt.runtime.scripted import ScriptEntry
from blade_opt.runtime.session import Session
from blade_opt.shape_infer.made_up import MadeUp
from blade_opt.shape_infer.observed import Observed
from blade_opt.shape_infer.overrides import set_ranges

_one_at_a_time = threading.RLock()  # export keeps its state in globals


def run(
    module: nn.Module,
    sample_inputs: Any,
    config: Config,
    dry_run: bool = False,
    debugging: bool = False,
) -> nn.Module:
    """With `debugging` or a dump, the result keeps the graph behind every engine."""
    if not isinstance(module, nn.Module):
        raise BladeError(f"optimize takes an nn.Module, not a {type(module).__name__}.")
    module = module.module if isinstance(module, OptimizedModule) else module
    check_module_names(module, config)
    started, steps = time.monotonic(), Steps()
    with _one_at_a_time, quietly(), steps.bar, torch.inference_mode(False), torch.no_grad():
        own, runner = _private_copy(module)
        signature, made_up = forward_signature(own), MadeUp(runner.device)
        observed = observe(module, runner, signature, made_up.expand(sample_inputs))
        set_ranges(observed, config.shapes or made_up.ranges(signature))
        assert runner.device is not None
        backends, missing = choose_backends(config, runner.device)
        context = Context(
            Session(config, runner.device), backends, steps, started, dry_run, debugging
        )
        _start_plan(context, observed, made_up, missing)
        with same_randomness(runner.device), autocast_as(()), pools_of_any_size():
            if context.measures:
                eager = finishing.milliseconds({"": runner.function}, observed, runner, context)
                context.module_milliseconds = eager[""]
            route = _script if isinstance(own, ScriptModule) else _python
            fast = route(own, observed, runner, context)
        finishing.write_plan(context)
        variants = [variant for each in context.dispatchers for variant in each.variants]
        context.session.plan.flows = list(map(describing.flow_of, variants))
        if not context.debugging and config.dump_dir is None:
            context.session.sources = context.session.plain_sources()
        context.session.has_state = bool(runner.state.written or runner.state.stateful)
        context.session.start_serving()
    if runner.device.type == "cuda":
        for message in missing:
            warnings.warn(message, stacklevel=3)
    return fast


def check_module_names(module: nn.Module, config: Config) -> None:
    known = {name for name, _ in module.named_modules(remove_duplicate=False) if name}
    for name in config.torch_executed_modules:
        if name not in known:
            raise ConfigError(f"torch_executed_modules: no module {name!r}. {suggest(name, known)}")


def _private_copy(module: nn.Module) -> tuple[nn.Module, Runner]:
    device = device_of(module)
    try:
        if isinstance(module, ScriptModule):
            frozen = frozen_copy(module)
            return frozen, script_runner(jit.as_function(frozen), device)
        own = snapshot(module)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise BladeError(f"Cannot take a snapshot of the module: {summarize(error)}") from error
    return own, Runner(own, own, ModuleState(own), device)


def _start_plan(context: Context, observed: Observed, made_up: MadeUp, missing: list[str]) -> None:
    plan = context.session.plan
    context.session.ranges = {kind: group.ranges for kind, group in observed.groups.items()}
    plan.notes += missing
    describing.describe_options(plan, context.config)
    describing.describe_inputs(plan, observed)
    if made_up.templates:
        plan.note(
            "The sample data was made up from blade_opt.Input, so checks, timings and calibration "
            "did not see real values, nor the branches and sizes that those lead to."
        )
    if context.dry_run:
        plan.note("Dry run: nothing was built, checked or timed, and any of that may move an op.")
        del context.backends[1:]  # only timing would choose another
    if context.config.dump_dir is not None:
        _prepare_folder(context.config.dump_dir)


def _prepare_folder(folder: Path) -> None:
    """Removes the numbered files of an earlier dump, which would mix with the new ones."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("passes/[0-9][0-9][0-9]*_*.txt"):
            stale.unlink()
        for stale in folder.glob("failed/*/cluster.json"):
            shutil.rmtree(stale.parent)
    except OSError as error:
        raise ConfigError(f"dump_dir: cannot make {error.filename}: {error.strerror}.") from error


def _finish(
    fast: Callable[..., Any],
    rivals: tuple[Any, Any],
    observed: Observed,
    runner: Runner,
    context: Context,
) -> None:
    """`rivals` are the optimized and the original function, for timing."""
    if context.dry_run:
        return
    finishing.verify(fast, observed, runner, context)
    finishing.prepare_graphs(context)
    finishing.keep_only_if_faster(*rivals, observed, runner, context)
    if context.config.dump_dir is not None:
        context.steps.show("Timing each cluster for the dump")
        with runner.state.preserved(context.device):
            calls = [partial(call.copy().apply, rivals[0]) for call in observed.hot_calls]
            context.session.plan.profile = measure(context.session, calls)


def _python(root: nn.Module, observed: Observed, runner: Runner, context: Context) -> nn.Module:
    context.session.lazy = settle_lazy_state(observed, runner, context.session.plan.note)
    forwards = ModuleRoute(root, runner, context).run(observed)
    finishing.drop_idle(context)
    entry = entry_for(root, forwards, observed, context)
    runner.function = original = _bypassing(root, context.session)
    _finish(entry, (entry, original), observed, runner, context)
    context.session.lazy.unsettle()
    entry.use(entry.variants)
    if any(each.variants for each in context.dispatchers) or not context.measures:
        return OptimizedModule(root, entry, context.session)
    for module, forward in forwards.items():  # nothing gained, so take even the guards away
        if vars(module).get("forward") is forward and hasattr(forward, "original"):
            vars(module)["forward"] = forward.original
    plain = root if any(own_hooks(root)) else root.forward
    return OptimizedModule(
        root, entry if context.config.on_miss == "raise" else plain, context.session
    )


def _bypassing(root: nn.Module, session: Session) -> Callable[..., Any]:
    def original(*args: Any, **kwargs: Any) -> Any:
        session.bypass.active = True
        try:
            return root(*args, **kwargs)
        finally:
            session.bypass.active = False

    return original


def _script(frozen: Any, observed: Observed, runner: Runner, context: Context) -> nn.Module:
    original = frozen_copy(frozen)
    optimize_script(frozen, observed, context, entry=True)
    finishing.drop_idle(context)
    rivals = copy.deepcopy(frozen), copy.deepcopy(original)  # timing must not advance their state
    _finish(jit.as_function(frozen), rivals, observed, runner, context)
    idle = context.measures and not any(each.variants for each in context.dispatchers)
    fast = original if idle and context.config.on_miss == "torch" else frozen
    restore_attributes(fast)
    vars(fast).update({"forward": ScriptEntry(fast.forward), SESSION_ATTRIBUTE: context.session})
    return fast
