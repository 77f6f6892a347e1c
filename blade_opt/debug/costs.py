"""Reading a profile: what each reason for staying in Torch costs."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from blade_opt.plan import Fallback, Origin, Plan, Profile, Reason

_MAX_ROWS = 40


def fallback_costs(plan: Plan, profile: Profile | None) -> list[dict[str, Any]]:
    """One entry for each reason, the costliest first; without a profile, the most frequent.

    Ops that run in Python or TorchScript cannot be timed one by one. Their reasons are marked
    `outside_graphs`, and each is given all the time that no graph accounts for.
    """
    spent: dict[Hashable, float] = defaultdict(float)
    for step in profile.steps if profile else ():
        spent[_key(step.name, step.origin)] += step.milliseconds
    in_graphs = {_key(step.name, step.origin) for flow in plan.flows for step in flow}
    in_graphs.update(spent, *(map(_key, each.ops, each.origins) for each in plan.clusters))
    by_reason: dict[str, list[Fallback]] = defaultdict(list)
    for each in plan.fallbacks:
        by_reason[each.explain()].append(each)
    costs = []
    for reason, left in by_reason.items():
        keys = {_key(each.op, each.origin) for each in left}
        outside = not keys <= in_graphs and left[0].reason is not Reason.NO_SAMPLE
        timed = sum(spent.get(key, 0.0) for key in keys)
        costs.append(
            {
                "reason": reason,
                "kind": left[0].reason.name.lower(),
                "count": len(left),
                "ops": dict(Counter(each.op for each in left).most_common()),
                "sources": list(dict.fromkeys(each.origin.source for each in left)),
                "milliseconds": profile and timed + outside * _unaccounted(profile),
                "outside_graphs": outside,
            }
        )
    return sorted(costs, key=lambda each: (each["milliseconds"] or 0, each["count"]), reverse=True)


def _key(name: str, origin: Origin | None) -> Hashable:
    """The graphs of a saved file keep only each op's innermost module."""
    return name, origin and (origin.source, origin.module)


def _unaccounted(profile: Profile) -> float:
    return max(0.0, profile.milliseconds - sum(step.milliseconds for step in profile.steps))


@dataclass(repr=False)
class ProfileTable:
    """Print it, or read `profile`."""

    plan: Plan
    profile: Profile

    def __repr__(self) -> str:
        backends = {cluster.name: cluster.backend for cluster in self.plan.clusters}
        reasons = {_key(each.op, each.origin): each.explain() for each in self.plan.fallbacks}
        rows: dict[str, float] = defaultdict(float)
        for step in self.profile.steps:
            if step.origin is None:
                rival = "" if step.in_torch is None else f" (Torch takes {step.in_torch:.3f} ms)"
                label = f"{step.name} on {backends.get(step.name)}{rival}"
            elif reason := reasons.get(_key(step.name, step.origin)):
                label = f"{step.name} ({step.origin.source}): {reason}"
            else:
                label = "views, sizes and copies between clusters"
            rows[label] += step.milliseconds
        rows["outside graphs: Python, TorchScript, guards and this profiler"] = _unaccounted(
            self.profile
        )
        total = sum(rows.values())
        ranked = sorted(rows.items(), key=lambda row: -row[1])
        if rest := ranked[_MAX_ROWS:]:
            ranked[_MAX_ROWS:] = [(f"{len(rest)} more", sum(spent for _, spent in rest))]
        lines = [f"{spent:9.3f} ms {spent / total:4.0%}  {label}" for label, spent in ranked]
        return "\n".join([f"{total:9.3f} ms a call, run one step at a time", *lines])
