"""The route for an `nn.Module`: export it, or else script it, or else do so for its children."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from blade_opt.capture.export import CaptureError, Subject, definition_of, python_locator
from blade_opt.capture.signature import forward_signature
from blade_opt.capture.snapshot import own_hooks
from blade_opt.capture.torchscript.freezing import frozen_copy
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.regions import Captured, capture
from blade_opt.pipeline.running import Runner
from blade_opt.pipeline.script_route import optimize_script, try_scripting
from blade_opt.pipeline.variants import build_dispatcher
from blade_opt.plan import Fallback, Origin, Reason
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.shape_infer.observed import Observed
from blade_opt.shape_infer.probing import Recorder, record_inside

Forward = Callable[..., Any]


class ModuleRoute:
    """Finds a faster `forward` for each outermost module that has one."""

    def __init__(self, root: nn.Module, runner: Runner, context: Context) -> None:
        self._root, self._runner, self._context = root, runner, context
        self._paths = {module: path for path, module in root.named_modules()}
        self._kept: set[nn.Module] = set()  # their own `forward` stays in Python
        self._settled: dict[nn.Module, Forward | None] = {}

    def run(self, observed: Observed) -> dict[nn.Module, Forward]:
        pending = {self._root: observed}
        if any(own_hooks(self._root)):  # a hook may change the arguments on their way in
            pending = self._record(observed)
        while pending:
            kept = len(self._kept)
            for module, calls in pending.items():
                self._optimize(module, calls)
            pending = self._record(observed) if len(self._kept) > kept else {}
        return {module: forward for module, forward in self._settled.items() if forward}

    def _optimize(self, module: nn.Module, observed: Observed) -> None:
        context, path = self._context, self._paths[module]
        if path and context.excludes_module(path):
            self._settled[module] = None
            self._list(module, Reason.EXCLUDED_MODULE, "", None)
        elif path and context.seconds_left <= 0:
            self._settled[module] = None
            self._list(module, Reason.OUT_OF_TIME, "", None)
        elif isinstance(module, torch.jit.ScriptModule):
            self._settled[module] = optimize_script(frozen_copy(module), observed, context, path)
        elif obstacle := self._obstacle(module):
            self._keep(module, obstacle)
        else:
            self._export_or_script(module, observed)

    def _export_or_script(self, module: nn.Module, observed: Observed) -> None:
        context, path, origin = self._context, self._paths[module], None
        locate = python_locator({id(each): name for each, name in self._paths.items()}, path)
        subject = Subject(path or type(module).__name__, module, locate, self._runner.state.caches)
        captured: Captured | None = None
        try:
            captured = capture(subject, observed, self._runner, context)
            cause = "its graph would fit only some of the sizes in range"
        except CaptureError as error:
            cause, origin = str(error), error.origin
        if captured is None or captured.partial:
            runner = replace(self._runner, function=module.forward)
            if scripted := try_scripting(module, observed, runner, context, path):
                self._settled[module] = scripted
                return
            if captured is None or any(
                any(True for _ in c.parameters()) for c in module.children()
            ):
                self._keep(module, cause, origin)
                return
        signature = forward_signature(module)
        self._settled[module] = build_dispatcher(captured, signature, module.forward, context)

    def _obstacle(self, module: nn.Module) -> str | None:
        for each in module.modules():
            name = self._paths[each] or type(each).__name__
            if each in self._runner.state.stateful:
                return f"calls change Python state in {name}"
            if each is not module and any(own_hooks(each)):
                return f"{name} has a hook"
            if isinstance(each, torch.jit.ScriptModule):
                return f"{name} is TorchScript"
        return None

    def _keep(self, module: nn.Module, cause: str, origin: Origin | None = None) -> None:
        self._kept.add(module)
        self._list(module, Reason.NOT_CAPTURED, cause, origin)

    def _list(self, module: nn.Module, reason: Reason, cause: str, origin: Origin | None) -> None:
        source = (origin and origin.source) or definition_of(module)
        where = Origin(source, tuple(filter(None, [self._paths[module]])))
        entry = Fallback(f"{type(module).__name__}.forward", reason, where, cause)
        self._context.session.plan.fallbacks.append(entry)

    def _record(self, observed: Observed) -> dict[nn.Module, Observed]:
        """The calls of the outermost modules that are still undecided."""
        self._context.steps.show("Recording the calls of child modules")
        inner_scripts = {
            inner
            for each in self._paths
            if isinstance(each, torch.jit.ScriptModule)
            for inner in list(each.modules())[1:]
        }
        wrapped = [
            module
            for module in self._paths
            if module not in self._kept and module not in inner_scripts and _is_callable(module)
        ]
        recorders = {m: Recorder(forward_signature(m)) for m in wrapped if m not in self._settled}
        with _recording(wrapped, recorders):
            record_inside(self._runner.run, observed, list(recorders.values()))
        return {module: each.observed for module, each in recorders.items() if each.observed.groups}


def _is_callable(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return hasattr(module, "forward")
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


@contextmanager
def _recording(modules: list[nn.Module], recorders: dict[nn.Module, Recorder]) -> Iterator[None]:
    depth = 0

    def wrap(module: nn.Module) -> Forward:
        forward = module.forward

        def recorded(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth == 0 and module in recorders:
                recorders[module].record(args, kwargs)
            depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                depth -= 1

        return functools.wraps(forward)(recorded) if inspect.ismethod(forward) else recorded

    own = {module: vars(module).get("forward") for module in modules}
    for module in modules:
        vars(module)["forward"] = wrap(module)
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            vars(module).update({"forward": forward} if forward else {})


def entry_for(
    root: nn.Module, forwards: dict[nn.Module, Forward], observed: Observed, context: Context
) -> Dispatcher:
    """Puts each faster `forward` in its module, and returns what the user's calls enter by."""
    ranges = {kind: group.ranges for kind, group in observed.groups.items()}
    own = forwards.get(root)
    if isinstance(own, Dispatcher) and own.variants and not any(own_hooks(root)):
        own.ranges = ranges
        return own
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    return Dispatcher(context.session, forward_signature(root), root, [], ranges)
