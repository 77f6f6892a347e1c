"""Writing down in the plan, as plain data, what was asked for, what was seen and what was made."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch import fx

from blade_opt.config import Config
from blade_opt.ir.nodes import is_computing, is_scalar, op_name, origin, placeholders, results
from blade_opt.ir.sizes import describe
from blade_opt.plan import Plan, Seen, Step, TensorRange
from blade_opt.runtime.dispatch import Variant
from blade_opt.shape_infer.observed import MAX_KINDS, Observed

_MAX_SHAPES_LISTED = 256
Feeders = list[int]  # the steps that a value comes from


def describe_options(plan: Plan, config: Config) -> None:
    """Those that decide the plan, and that YAML can hold. The ranges stand for `shapes`."""
    for option in fields(config):
        given = getattr(config, option.name)
        left_out = option.name in ("shapes", "dump_dir", "cache_dir", "cache_limit") or callable(
            given
        )
        if given != option.default and not left_out:
            plan.options[option.name] = list(given) if isinstance(given, tuple) else given


def describe_inputs(plan: Plan, observed: Observed) -> None:
    if observed.overflowed:
        plan.note(
            f"Only the first {MAX_KINDS} combinations of dtypes, flags and scalars were kept."
        )
    merged: dict[tuple[str, str, int], TensorRange] = {}
    for kind, group in observed.groups.items():
        names = group.examples[0].call.names
        dtypes = [leaf[0] if leaf else None for leaf in kind.leaves]
        for each in describe(names, dtypes, group.ranges):
            known = merged.setdefault((each.name, each.dtype, len(each.min)), each)
            known.min = list(map(min, known.min, each.min))
            known.max = list(map(max, known.max, each.max))
            known.opt = known.opt + [shape for shape in each.opt if shape not in known.opt]
        for extent in group.ranges:
            # Unlike `describe`, this keeps plain ints, and each input's part of every hot call.
            plan.ranges.append(
                [
                    TensorRange(
                        name,
                        str(dtype or "int").removeprefix("torch."),
                        list(extent.min[index]),
                        [list(shapes[index]) for shapes in extent.opt],
                        list(extent.max[index]),
                    )
                    for index, (name, dtype) in enumerate(zip(names, dtypes))
                ]
            )
        plan.sampled += [
            Seen(dict(zip(names, map(list, shapes))), calls)
            for shapes, calls in group.counts.most_common(_MAX_SHAPES_LISTED)
        ]
    plan.inputs = list(merged.values())


def wiring(graph: fx.Graph, ops_of: dict[fx.Node, list[str]]) -> list[Feeders]:
    """For each op of a cluster, the ops that feed it. The ops of one fused node form a chain."""
    reads: list[Feeders] = []

    def visit(node: fx.Node, feeders: Feeders) -> Feeders:
        for _ in ops_of.get(node, ()):
            reads.append(feeders)
            feeders = [len(reads) - 1]
        return feeders

    _follow(graph, [[] for _ in placeholders(graph)], visit)
    return reads


def flow_of(variant: Variant) -> list[Step]:
    """The region's clusters and the ops left in Torch, as laid out for the most frequent shape."""
    steps: list[Step] = []

    def add(step: Step) -> Feeders:
        steps.append(step)
        return [len(steps) - 1]

    def visit(node: fx.Node, feeders: Feeders) -> Feeders:
        return add(Step(op_name(node), origin(node), feeders)) if is_computing(node) else feeders

    def cluster(name: str) -> Callable[..., list[Feeders]]:
        return lambda *inputs: [add(Step(name, None, _union(inputs)))]

    def stretch(index: int) -> Callable[..., list[Feeders]]:
        layout = variant.stretches[index].layouts[0]
        callees = [cluster(each.name) for each in layout.clusters]
        return lambda *inputs: _follow(layout.graph, [*callees, *inputs], visit)

    stretches = list(map(stretch, range(len(variant.stretches))))
    _follow(variant.graph, [*stretches, *([] for _ in variant.kind.leaves)], visit)
    return steps


def _follow(
    graph: fx.Graph, inputs: Sequence[Any], visit: Callable[[fx.Node, Feeders], Feeders]
) -> list[Feeders]:
    """Carries feeders through a graph. Sizes carry none, or everything would feed everything."""
    values: dict[fx.Node, Any] = dict(zip(placeholders(graph), inputs))
    for node in graph.nodes:
        given = [values[each] for each in node.all_input_nodes if not is_scalar(each)]
        args: Any = node.args
        if node.target is operator.call:
            values[node] = values[args[0]](*(values[each] for each in args[1:]))
        elif node.target is operator.getitem and args[0].target is operator.call:
            values[node] = given[0][min(args[1], len(given[0]) - 1)]  # a cluster's are all alike
        elif node.op in ("call_function", "get_attr"):
            values[node] = visit(node, _union(given))
    return [values[each] if isinstance(each, fx.Node) else [] for each in results(graph)]


def _union(groups: Sequence[Feeders]) -> Feeders:
    return sorted({index for group in groups for index in group})
