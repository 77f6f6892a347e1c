"""Folding a plan's ops by cluster and by module, so that no view has more than a few boxes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile

from blade_opt.plan import Cluster, Fallback, Origin, Plan, Step

MAX_BOXES = 12
TORCH = "torch"


@dataclass(eq=False)
class Box:
    """An op, or a fold that opens into boxes of its own."""

    label: str
    detail: str = ""
    path: tuple[str, ...] = ()  # of the module that holds all of it
    backend: str = ""  # of an op or a cluster
    children: list["Box"] = field(default_factory=list)
    reads: list["Box"] = field(default_factory=list)  # ops and clusters that feed this one
    is_cluster: bool = False

    @cached_property
    def ops(self) -> Counter[str]:
        """How many run on each backend."""
        if not self.children:
            return Counter([self.backend])
        return sum((child.ops for child in self.children), Counter())

    @cached_property
    def inside(self) -> list["Box"]:
        return [self, *(box for child in self.children for box in child.inside)]


def fold_plan(plan: Plan) -> Box:
    clusters = {cluster.name: cluster for cluster in plan.clusters}
    reasons = {(each.op, each.origin): each for each in plan.fallbacks}
    drawn = {(step.name, step.origin) for flow in plan.flows for step in flow}
    parts = [
        _fold(f"region {index}", _flow(flow, clusters, reasons))
        for index, flow in enumerate(plan.flows)
        if flow
    ]
    if others := [_cluster(c) for c in plan.clusters if (c.name, None) not in drawn]:
        parts.append(_fold("other clusters", others))
    if left := [_left(each) for each in plan.fallbacks if (each.op, each.origin) not in drawn]:
        parts.append(_fold("other ops in Torch", left))
    while len(parts) == 1 and parts[0].children and not parts[0].is_cluster:
        parts = parts[0].children
    return Box("model", children=_few(parts))


def _flow(
    steps: list[Step], clusters: dict[str, Cluster], reasons: dict[tuple[str, Origin], Fallback]
) -> list[Box]:
    boxes: list[Box] = []
    for step in steps:
        if step.origin is None:
            boxes.append(_cluster(clusters[step.name]))
        elif fallback := reasons.get((step.name, step.origin)):
            boxes.append(_left(fallback))
        else:
            boxes.append(_op(step.name, step.origin, TORCH))
        boxes[-1].reads = [boxes[index] for index in step.reads]
    return boxes


def _op(name: str, origin: Origin, backend: str, remark: str = "") -> Box:
    detail = " ".join(filter(None, [origin.source, origin.module, remark]))
    return Box(name, detail, tuple(filter(None, origin.module.split("."))), backend)


def _left(fallback: Fallback) -> Box:
    return _op(fallback.op, fallback.origin, TORCH, f"({fallback.explain()})")


def _cluster(cluster: Cluster) -> Box:
    ops = [_op(name, origin, cluster.backend) for name, origin in zip(cluster.ops, cluster.origins)]
    for op, reads in zip(ops, cluster.reads):
        op.reads = [ops[index] for index in reads]
    return Box(cluster.name, "", _shared_path(ops), cluster.backend, _few(ops), is_cluster=True)


def _shared_path(boxes: list[Box]) -> tuple[str, ...]:
    levels = map(set, zip(*(box.path for box in boxes)))
    return tuple(level.pop() for level in takewhile(lambda level: len(level) == 1, levels))


def _fold(label: str, boxes: list[Box]) -> Box:
    return Box(label, path=_shared_path(boxes), children=_few(boxes))


def _few(boxes: list[Box]) -> list[Box]:
    """Only neighbours in the order of execution are folded together, so edges form no cycle."""
    if len(boxes) <= MAX_BOXES:
        return boxes
    depth = len(_shared_path(boxes))
    runs = [list(run) for _, run in groupby(boxes, key=lambda box: box.path[depth : depth + 1])]
    if len(runs) > 1:
        boxes = [box for run in runs for box in _by_module(run, depth)]
    if len(boxes) <= MAX_BOXES:
        return boxes
    size = math.ceil(len(boxes) / MAX_BOXES)
    size = max(size, min(MAX_BOXES, math.ceil(math.sqrt(len(boxes)))))
    chunks = [boxes[start : start + size] for start in range(0, len(boxes), size)]
    return [_fold(f"{c[0].label} … {c[-1].label}", c) if len(c) > 1 else c[0] for c in chunks]


def _by_module(run: list[Box], depth: int) -> list[Box]:
    path = _shared_path(run)
    return [_fold(".".join(path), run)] if len(run) > 1 and len(path) > depth else run
