"""The route for TorchScript: its interpreter keeps control, and calls a region for each run."""

import inspect
import keyword
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from blade_opt.calls import Call, Kind
from blade_opt.capture import torchscript
from blade_opt.capture.export import CaptureError, Subject
from blade_opt.capture.signature import forward_signature
from blade_opt.capture.state import ModuleState
from blade_opt.capture.torchscript import interpreter, jit
from blade_opt.capture.torchscript.freezing import frozen_copy
from blade_opt.capture.torchscript.interpreter import Interpreter, UntypedResultError, operands
from blade_opt.capture.torchscript.runs import Run, RunFinder, computes, sizes_by_data
from blade_opt.compare import Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.regions import capture
from blade_opt.pipeline.running import Runner
from blade_opt.pipeline.variants import build_dispatcher
from blade_opt.plan import Fallback, Reason
from blade_opt.runtime import script_op
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.runtime.scripted import Gate, ScriptedForward
from blade_opt.saving.script_file import save_with_engines
from blade_opt.shape_infer.observed import Observed
from blade_opt.shape_infer.probing import Recorder, record_inside

_MAX_ROUNDS = 6


def script_runner(function: Callable[..., Any], device: torch.device | None) -> Runner:
    """For a function that starts from fresh state on each call."""
    return Runner(function, nn.Module(), ModuleState(nn.Module()), device)


def optimize_script(
    frozen: ScriptModule, observed: Observed, context: Context, path: str = "", entry: bool = False
) -> ScriptModule:
    """Edits a `frozen_copy`. With `entry`, it also refuses calls outside the observed ranges."""
    return _ScriptRoute(frozen, observed, context, path).run(entry)


@dataclass
class _ScriptRoute:
    frozen: ScriptModule
    observed: Observed
    context: Context
    path: str

    def run(self, entry: bool) -> ScriptModule:
        self.model = jit.read_graph(self.frozen, self.path)
        finder = RunFinder(self.model)
        tried: dict[Run, Dispatcher | tuple[Reason, str]] = {}
        for _ in range(_MAX_ROUNDS):
            runs, outside = finder.find()
            pending = [run for run in runs if run not in tried and _is_worth_a_region(run)]
            if not pending:
                break
            for run, calls in self._record(pending).items():
                tried[run] = self._optimize(run, calls, finder)
        served = {run: found for run in runs if isinstance(found := tried.get(run), Dispatcher)}
        for node in outside:
            cause = Reason.DATA_DEPENDENT if sizes_by_data(node) else Reason.INTERPRETED
            self._list([node], cause, finder.barriers.get(node, ""))
        for run in runs:
            if not isinstance(found := tried.get(run, (Reason.INTERPRETED, "")), Dispatcher):
                self._list(run.inside, *found)
        self._insert(served, entry)
        if entry:
            save_with_engines(self.frozen, self.context.session)
        return self.frozen

    def _list(self, nodes: list[jit.Node], reason: Reason, detail: str) -> None:
        left = [
            Fallback(node.kind, reason, node.origin, detail) for node in nodes if computes(node)
        ]
        self.context.session.plan.fallbacks += left

    def _record(self, runs: list[Run]) -> dict[Run, Observed]:
        self.context.steps.show("Recording the calls of TorchScript regions")
        recorders = {run: Recorder(_signature(run)) for run in runs}
        handlers = {run: _recording(recorder) for run, recorder in recorders.items()}
        graph = self.frozen.graph.copy()
        jit.insert_regions(graph, self.model, _cuts(handlers), gate=None)
        runner = script_runner(jit.as_function(self.frozen, graph), self.context.device)
        record_inside(runner.run, self.observed, list(recorders.values()))
        return {run: recorder.observed for run, recorder in recorders.items()}

    def _optimize(
        self, run: Run, calls: Observed, finder: RunFinder
    ) -> Dispatcher | tuple[Reason, str]:
        if not calls.groups:
            return Reason.NO_SAMPLE, ""
        if self.context.seconds_left <= 0:
            return Reason.OUT_OF_TIME, ""
        function = Interpreter(run.nodes, run.inputs, run.outputs)
        name = f"TorchScript at {run.nodes[0].origin.source or 'the top'}"
        subject = Subject(name, function, interpreter.locate)
        runner = script_runner(function.forward, self.context.device)
        try:
            captured = capture(subject, calls, runner, self.context)
        except CaptureError as error:
            finder.barriers.update(dict.fromkeys(_blamed(run, calls, error), str(error)))
            return Reason.NOT_CAPTURED, str(error)
        return build_dispatcher(captured, _signature(run), script_op.decline, self.context)

    def _insert(self, served: dict[Run, Dispatcher], entry: bool) -> None:
        session, gate = self.context.session, None
        ranges = {kind: group.ranges for kind, group in self.observed.groups.items()}
        inputs = self.model.inputs[1:]
        whole = next(iter(served)) if len(served) == 1 else None
        if entry and whole and set(whole.inputs) == set(inputs) and _all_tensors(inputs):
            served[whole].ranges = _reordered(ranges, served[whole], whole, inputs)
        elif entry:
            gate = Gate(Dispatcher(session, jit.signature_of(self.frozen), bool, [], ranges))
        key = script_op.register(gate) if gate else None
        jit.insert_regions(self.frozen.graph, self.model, _cuts(served), key)
        session.keep_alive += [gate, *served.values()]


def _is_worth_a_region(run: Run) -> bool:
    """Joining a list of tensors gains nothing, and its length tends to vary."""
    joins = ("aten::cat", "aten::stack")
    return any(computes(node) and node.kind not in joins for node in run.inside)


def _all_tensors(values: list[jit.Value]) -> bool:
    return all(each.type == "Tensor" for each in values)


def _reordered(
    ranges: dict[Kind, Any], dispatcher: Dispatcher, run: Run, inputs: list[jit.Value]
) -> dict[Kind, Any] | None:
    """The module's ranges for the one region that takes all its inputs, which saves a gate."""
    order = [inputs.index(each) for each in run.inputs]
    return {
        variant.kind: [extent.select(order) for extent in known]
        for variant in dispatcher.variants
        for kind, known in ranges.items()
        if (tuple(kind.leaves[i] for i in order), kind.autocast)
        == (variant.kind.leaves, variant.kind.autocast)
    }


def _signature(run: Run) -> inspect.Signature:
    names: list[str] = []
    for index, given in enumerate(run.inputs):
        name = given.name.split(".")[0]
        plain = name.isidentifier() and not keyword.iskeyword(name) and name not in names
        names.append(name if plain else f"value_{index}")
    return inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names]
    )


def _recording(recorder: Recorder) -> Callable[..., None]:
    return lambda *args: recorder.record(args, {})


def _cuts(handlers: dict[Run, Any]) -> list[jit.Cut]:
    return [
        jit.Cut(script_op.register(handler), run.nodes, run.inputs, run.outputs)
        for run, handler in handlers.items()
    ]


def _blamed(run: Run, calls: Observed, error: CaptureError) -> list[jit.Node]:
    """Where to cut a run that could not be captured, so that its parts may be."""
    cause = error.__cause__
    if isinstance(cause, UntypedResultError):
        return [cause.args[0]]
    frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__ if cause else None)]
    if frames and (nodes := interpreter.nodes_on_stack(frames[-1])):
        return nodes
    arguments = zip(*(kind.structure[3] for kind in calls.groups))
    varying = {given for given, forms in zip(run.inputs, arguments) if len(set(forms)) > 1}
    readers = [n for n in run.nodes if any(varying.intersection(operands(i)) for i in n.walk())]
    return readers or [run.nodes[len(run.nodes) // 2]]


def try_scripting(
    module: nn.Module, observed: Observed, runner: Runner, context: Context, path: str
) -> ScriptedForward | None:
    """A `forward` that runs the module as TorchScript, if that does the same on every sample."""
    if runner.state.written:  # the script would have a copy of the state
        return None
    if context.seconds_left <= 0:
        return None
    try:
        script = torchscript.script(module)
    except Exception:  # the compiler raises all sorts; the report has export's cause instead
        logging.getLogger(__name__).debug("The module does not script.", exc_info=True)
        return None
    try:
        frozen = frozen_copy(script)
        function = jit.as_function(frozen)
        same = all(_agrees(example.call, function, runner) for example in observed.examples)
    except Exception as error:  # the interpreter also passes on what the user's code raises
        name = path or type(module).__name__
        context.session.plan.note(f"{name} scripts, but does not run so: {summarize(error)}")
        return None
    if not same or jit.has_state(frozen):
        return None
    fast = optimize_script(frozen, observed, context, path)
    signature = forward_signature(module)
    scripted = ScriptedForward(context.session, fast, module.forward, observed.groups, signature)
    context.session.keep_alive.append(scripted)  # for `save`, even if it proves no faster
    return scripted


def _agrees(call: Call, function: Callable[..., Any], runner: Runner) -> bool:
    expected = runner.outcome(call)
    untouched = compare(expected["arguments"], call.named(), Tolerance(0.0)).problem is None
    return untouched and compare(runner.outcome(call, function), expected).problem is None
