"""Lowering as much of a stretch as the samples allow within the tolerance."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import itemgetter

from torch import fx

from blade_opt.compare import HALVES, Tolerance, tolerance_at
from blade_opt.ir.nodes import copy_graph, op_name, origin, remove_dead
from blade_opt.ir.program import compile_graph
from blade_opt.passes import eight_bits, half_precision
from blade_opt.passes.fusion.linears import merge_linears
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.context import Context
from blade_opt.plan import Fallback, Reason

_MAX_RANKED = 256
_SHARE_IF_TOUCHY = 0.625

Lower = Callable[[Sequence[fx.Node]], fx.Graph]


def lower_precision(part: Part, precision: str, share: float, context: Context) -> Part:
    """Within this share of the tolerance. The part itself if nothing can be lowered."""
    context.steps.show(f"Lowering to {precision}")
    given = context.config.tolerance
    search = _Search(
        part, (given if isinstance(given, float) else tolerance_at(precision)) * share, context
    )
    graph = (
        _halved(part, precision, search)
        if precision in HALVES
        else _in_eight_bits(part, precision, search)
    )
    return part if graph is None else replace(part, graph=graph)


class _Search:
    def __init__(self, part: Part, limit: float, context: Context) -> None:
        self._part, self._expected = part, part.run_on_samples()
        self.limit, self._context = limit, context

    def error(self, graph: fx.Graph) -> float:
        return self._part.check(compile_graph(graph), self._expected, Tolerance(self.limit)).error

    def most_that_fit(self, units: Sequence[list[fx.Node]], lower: Lower) -> list[fx.Node]:
        """Ranks the units by the error that each causes alone, and takes them while they fit."""

        def joined(chosen: Sequence[list[fx.Node]]) -> list[fx.Node]:
            return [node for unit in chosen for node in unit]

        if self.error(lower(joined(units))) <= self.limit:
            return joined(units)
        in_time = takewhile(lambda _: self._context.seconds_left > 0, units[:_MAX_RANKED])
        alone = [(self.error(lower(unit)), unit) for unit in in_time]
        ranked = [unit for _, unit in sorted(alone, key=itemgetter(0))]
        # Where one layer alone is too much, errors jump from input to input, so leave more room.
        touchy = any(error > self.limit for error, _ in alone)
        limit = self.limit * (_SHARE_IF_TOUCHY if touchy else 1)
        too_many = bisect_left(
            range(1, len(ranked) + 1),
            True,
            key=lambda count: self.error(lower(joined(ranked[:count]))) > limit,
        )
        return joined(ranked[:too_many])

    def report(self, precision: str, lowered: int, kept: dict[fx.Node, str]) -> None:
        plan = self._context.session.plan
        if lowered or kept:
            plan.note(f"precision={precision}: {lowered} products lowered, {len(kept)} ops kept.")
        plan.kept_precise += [
            Fallback(op_name(node), Reason.PRECISE, origin(node), why) for node, why in kept.items()
        ]


def _halved(part: Part, precision: str, search: _Search) -> fx.Graph | None:
    dtype = HALVES[precision]
    risky = half_precision.overflowing(part.graph, part.samples, dtype)
    products = half_precision.candidates(part.graph)
    kept = {
        node: f"its values leave the range of {precision}" for node in products if node in risky
    }
    chosen = [node for node in products if node not in risky]
    graph = half_precision.lower(part.graph, dtype, chosen, risky)
    if chosen and search.error(graph) > search.limit:

        def products_only(nodes: Sequence[fx.Node]) -> fx.Graph:
            return half_precision.lower(part.graph, dtype, nodes, None)

        tried, chosen = chosen, search.most_that_fit([[n] for n in chosen], products_only)
        kept.update({node: "it loses too much accuracy" for node in tried if node not in chosen})
        graph = products_only(chosen)
    search.report(precision, len(chosen), kept)
    return graph if chosen else None


def _in_eight_bits(part: Part, precision: str, search: _Search) -> fx.Graph | None:
    source = copy_graph(part.graph)
    if precision == "fp8":  # merged layers must share one scale
        merge_linears(source)
        remove_dead(source)
    units = eight_bits.units(eight_bits.candidates(source, precision), precision)
    layers = [node for unit in units for node in unit]
    peaks = eight_bits.calibrate(source, part.samples, set(layers))

    def lower(nodes: Sequence[fx.Node]) -> fx.Graph:
        return eight_bits.lower(source, precision, {node: peaks[node] for node in nodes})

    chosen = search.most_that_fit(units, lower) if layers else []
    kept = {node: "it loses too much accuracy" for node in layers if node not in chosen}
    search.report(precision, len(chosen), kept)
    return lower(chosen) if chosen else None
