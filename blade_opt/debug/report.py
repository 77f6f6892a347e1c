"""What runs where, at which shapes, and why, as data and as text."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from blade_opt.plan import Plan


class Report:
    """The plan and its counters at one moment."""

    def __init__(self, plan: Plan) -> None:
        self._data = {
            "inputs": [asdict(each) for each in plan.inputs],
            "clusters": [
                {
                    "name": cluster.name,
                    "backend": cluster.backend,
                    "ops": list(cluster.ops),
                    "sources": [origin.source for origin in cluster.origins],
                    "modules": [origin.module for origin in cluster.origins],
                    "inputs": [asdict(each) for each in cluster.inputs],
                    "outputs": [asdict(each) for each in cluster.outputs],
                    "error": cluster.error if cluster.error < float("inf") else None,
                    "calls": cluster.calls,
                }
                for cluster in plan.clusters
            ],
            "fallbacks": [
                {
                    "op": each.op,
                    "reason": each.explain(),
                    "kind": each.reason.name.lower(),
                    "source": each.origin.source,
                    "module": each.origin.module,
                }
                for each in plan.fallbacks
            ],
            "kept_precise": [
                {
                    "op": e.op,
                    "reason": e.detail,
                    "source": e.origin.source,
                    "module": e.origin.module,
                }
                for e in plan.kept_precise
            ],
            "fallback_calls": plan.misses.total(),
            "misses": dict(plan.misses.most_common()),
            "placements": [asdict(each) for each in plan.placements],
            "notes": list(plan.notes),
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def __repr__(self) -> str:
        data: dict[str, Any] = self._data
        sections = {
            "Inputs": list(map(_tensor, data["inputs"])),
            "Clusters": [line for each in data["clusters"] for line in _cluster(each)] or ["none"],
            "Left in Torch": _fallbacks(data["fallbacks"]) or ["nothing"],
            "Kept in the model's precision": _fallbacks(data["kept_precise"]),
            "Timings": list(map(_placement, data["placements"])),
            f"Calls that ran in Torch: {data['fallback_calls']}": [
                f"{count} x {cause}" for cause, count in data["misses"].items()
            ]
            or [""],
            "Notes": data["notes"],
        }
        return "\n".join(
            "\n".join([title, *(f"  {line}" for line in lines if line)])
            for title, lines in sections.items()
            if lines
        )


def _tensor(each: dict[str, Any]) -> str:
    if each["min"] == each["max"]:
        return f"{each['name']}: {each['dtype']} {each['min']}"
    hot = ", ".join(map(str, each["opt"]))
    return f"{each['name']}: {each['dtype']} {each['min']} to {each['max']}, most often {hot}"


def _cluster(each: dict[str, Any]) -> list[str]:
    ops = ", ".join(f"{op} x{count}" for op, count in Counter(each["ops"]).most_common())
    error = "near-ties" if each["error"] is None else f"{each['error']:.1e}"
    return [
        f"{each['name']} on {each['backend']}: {len(each['ops'])} ops, "
        f"error {error}, {each['calls']} calls",
        *(f"  in  {_tensor(tensor)}" for tensor in each["inputs"]),
        *(f"  out {_tensor(tensor)}" for tensor in each["outputs"]),
        f"  ops {ops}",
    ]


def _fallbacks(entries: list[dict[str, Any]]) -> list[str]:
    """One line for an op that stays for one reason at one place, however many layers have it."""
    counts = Counter((each["op"], each["source"], each["reason"]) for each in entries)
    modules = {(e["op"], e["source"], e["reason"]): e["module"] for e in reversed(entries)}
    lines = []
    for (op, source, reason), count in counts.items():
        module = f" in {modules[op, source, reason]}" if modules[op, source, reason] else ""
        more = f" and {count - 1} more" if count > 1 else ""
        lines.append(f"{op}{module}{more} ({source}): {reason}")
    return lines


def _placement(each: dict[str, Any]) -> str:
    times = ", ".join(f"{name} {time:.3g} ms" for name, time in each["milliseconds"].items())
    return f"{each['stretch']} at {each['shapes']}: {times}; chose {each['chosen']}"
