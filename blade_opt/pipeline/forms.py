"""The forms of one stretch that backends are given: lowered in precision, and fused."""

from dataclasses import replace

import torch
from torch import fx

from blade_opt.backends.base import Backend
from blade_opt.ir.nodes import calls_in
from blade_opt.ir.program import compile_graph
from blade_opt.passes.fusion import fuse
from blade_opt.passes.fusion.batch_norm import has_norm_to_fold
from blade_opt.passes.winograd import with_winograd
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.pass_log import AfterPass
from blade_opt.pipeline.precision import lower_precision

# Of the tolerance, at each attempt. The rest is for the engine's own rounding and unseen inputs.
_SHARES = (0.8, 0.5, 0.0)


class Forms:
    """Each form is made once, so backends that take the same one share its weights."""

    def __init__(self, part: Part, context: Context) -> None:
        self._context = context
        self._lowered = {"model": part}
        self._fused: dict[fx.Graph, Part] = {}
        self._outdated: list[Part] = []
        self._folded: Part | None = None  # the form with folded norms, once it has failed
        self._shares = list(_SHARES)
        self._listed = 0  # the ops kept precise before the last lowering
        for node in calls_in(part.graph):
            node.meta["kept"] = context.exclusion(node) is not None

    def for_backend(self, backend: Backend) -> dict[str, Part]:
        """By label, the forms that the backend should be tried on."""
        context, wanted = self._context, self._context.config.precision
        on_gpu = context.device.type == "cuda"
        usual = "fp16" if wanted == "fp8" and on_gpu else "model"  # what FP8 leaves is in fp16
        if wanted not in ("model", *backend.precisions) or not _runs_here(wanted, context.device):
            context.session.plan.note(f"{backend.name} has no fast {wanted} on {context.device}.")
            precisions = [usual]
        elif context.measures and (not on_gpu or wanted == "fp8"):  # there, lower may be slower
            precisions = [usual, wanted]
        else:
            precisions = [wanted]
        forms: dict[str, Part] = {}
        for precision in precisions:
            part = self._fusing(backend, self._lower(precision))
            if not any(part is known for known in forms.values()):
                forms[backend.name if precision == "model" else f"{backend.name} {precision}"] = (
                    part
                )
        if context.measures and backend.tries_winograd:
            plain = self._lowered["model"]
            if (graph := with_winograd(plain.graph)) is not None:
                forms[f"{backend.name} winograd"] = replace(plain, graph=graph)
        return forms

    def more_exact(self, backend: Backend, failed: Part) -> Part | None:
        """In place of a form that was beyond the tolerance as engines."""
        return self._less_lowered(backend, failed) or self._unfolded(backend, failed)

    def _may_unfold(self, form: Part) -> bool:
        plain = self._lowered["model"].graph
        return not self._folded and form is self._fused.get(plain) and has_norm_to_fold(plain)

    def _unfolded(self, backend: Backend, failed: Part) -> Part | None:
        """Folding a batch norm rounds the weights again, which some models amplify."""
        plain = self._lowered["model"]
        if self._may_unfold(failed):
            self._folded = self._fused.pop(plain.graph)
        return self._fusing(backend, plain) if failed is self._folded else None

    def _less_lowered(self, backend: Backend, failed: Part) -> Part | None:
        plan, wanted = self._context.session.plan, self._context.config.precision
        lowered = self._lowered.get(wanted)
        if wanted == "model" or lowered is None:
            return None
        if failed is not self._fusing(backend, lowered):  # another backend may have failed first
            outdated = any(failed is self._fusing(backend, each) for each in self._outdated)
            return self._fusing(backend, lowered) if outdated else None
        if len(self._shares) == 1:
            return None
        self._outdated.append(lowered)
        del self._shares[0], self._lowered[wanted], plan.kept_precise[self._listed :]
        return self._fusing(backend, self._lower(wanted))

    def _lower(self, precision: str) -> Part:
        if precision not in self._lowered:
            source = self._lower("fp16" if precision == "fp8" else "model")
            after = self._follow(source)
            self._listed = len(self._context.session.plan.kept_precise)
            self._lowered[precision] = lower_precision(
                source, precision, self._shares[0], self._context
            )
            after(f"lower_to_{precision}", self._lowered[precision].graph)
        return self._lowered[precision]

    def _fusing(self, backend: Backend, part: Part) -> Part:
        if not backend.wants_fusion:
            return part
        if part.graph not in self._fused:
            graph = fuse(part.graph, self._follow(part), folds=self._folded is None)
            fused = self._fused[part.graph] = replace(part, graph=graph)
            if self._may_unfold(fused) and self._disagrees(fused, part):  # before it is tuned
                self._unfolded(backend, fused)
        return self._fused[part.graph]

    def _disagrees(self, form: Part, part: Part) -> bool:
        tolerance = self._context.tolerance(form.graph)
        return bool(part.check(compile_graph(form.graph), part.run_on_samples(), tolerance).problem)

    def _follow(self, part: Part) -> AfterPass:
        return self._context.passes.follow(self._context.name("form"), part.graph)


def _runs_here(precision: str, device: torch.device) -> bool:
    if precision != "fp8":
        return True
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
