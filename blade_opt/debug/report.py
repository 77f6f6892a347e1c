"""What runs where, at which shapes, and why, as data, as text and as files."""

import copy
import json
from collections import Counter
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from blade_opt.debug.costs import fallback_costs
from blade_opt.debug.page import render_page
from blade_opt.errors import BladeError
from blade_opt.plan import Plan, TensorRange

_MAX_OUTSIDE_PRINTED = 12


class Report:
    """The plan and its counters at one moment."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan = copy.copy(plan)
        plan.outside = sorted(copy.deepcopy(plan.outside), key=lambda each: -each.calls)
        timed = {step.name: step for step in plan.profile.steps} if plan.profile else {}
        self._data: dict[str, Any] = {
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
                    "milliseconds": getattr(timed.get(cluster.name), "milliseconds", None),
                    "torch_milliseconds": getattr(timed.get(cluster.name), "in_torch", None),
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
            "fallback_costs": fallback_costs(plan, plan.profile),
            "milliseconds": plan.profile and plan.profile.milliseconds,
            "fallback_calls": plan.misses.total(),
            "misses": dict(plan.misses.most_common()),
            "outside": [asdict(each) for each in plan.outside],
            "covering_yaml": _config(plan, plan.wider) if plan.wider else None,
            "failed": list(plan.failed),
            "placements": [asdict(each) for each in plan.placements],
            "notes": list(plan.notes),
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def write(self, folder: str | PathLike[str]) -> None:
        """Writes report.html, report.json, report.txt, and the ranges as YAML configs."""
        plan = self._plan
        texts = {
            "report.txt": f"{self}\n",
            "report.json": json.dumps(self._data, indent=1),
            "report.html": render_page(plan, self._data),
            "ranges.yaml": _config(plan, plan.ranges) if plan.ranges else None,
            "covering.yaml": self._data["covering_yaml"],
        }
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                if text is not None:
                    Path(folder, name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise BladeError(f"Cannot write {error.filename}: {error.strerror}.") from error

    def __repr__(self) -> str:
        data = self._data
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
            "Shapes outside the ranges": _outside(data["outside"]),
            "A config that covers them": (data["covering_yaml"] or "").splitlines(),
            "Failed clusters, each with its weights and sample data": [
                f"failed/{name}" for name in data["failed"]
            ],
            "Notes": data["notes"],
        }
        return "\n".join(
            "\n".join([title, *(f"  {line}" for line in lines if line)])
            for title, lines in sections.items()
            if lines
        )


def _config(plan: Plan, ranges: list[list[TensorRange]]) -> str:
    """YAML that gives the plan's options, with these ranges."""
    entries: list[dict[str, Any]] = []
    for extents in ranges:
        entry = {each.name: _bounds(each) for each in extents}
        if entry and entry not in entries:
            entries.append(entry)
    content = {**plan.options, "shapes": entries[0] if len(entries) == 1 else entries}
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _bounds(each: TensorRange) -> dict[str, Any]:
    one = len(each.opt) == 1 and each.opt[0]
    return {"min": each.min, "opt": one or each.opt, "max": each.max}


def _outside(entries: list[dict[str, Any]]) -> list[str]:
    lines = [
        f"{each['calls']} x " + ", ".join(f"{name} {size}" for name, size in each["shapes"].items())
        for each in entries
    ]
    if len(lines) > _MAX_OUTSIDE_PRINTED:
        lines[_MAX_OUTSIDE_PRINTED:] = [f"and {len(lines) - _MAX_OUTSIDE_PRINTED} more"]
    return lines


def _tensor(each: dict[str, Any]) -> str:
    if each["min"] == each["max"]:
        return f"{each['name']}: {each['dtype']} {each['min']}"
    hot = ", ".join(map(str, each["opt"]))
    return f"{each['name']}: {each['dtype']} {each['min']} to {each['max']}, most often {hot}"


def _cluster(each: dict[str, Any]) -> list[str]:
    ops = ", ".join(f"{op} x{count}" for op, count in Counter(each["ops"]).most_common())
    error = "near-ties" if each["error"] is None else f"{each['error']:.1e}"
    time = f", {each['milliseconds']:.3g} ms" if each["milliseconds"] else ""
    rival = f" (Torch {each['torch_milliseconds']:.3g} ms)" if each["torch_milliseconds"] else ""
    return [
        f"{each['name']} on {each['backend']}: {len(each['ops'])} ops, "
        f"error {error}, {each['calls']} calls{time}{rival}",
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
    doubt = " (in doubt: other work disturbed the timings)" * each["in_doubt"]
    return f"{each['stretch']} at {each['shapes']}: {times}; chose {each['chosen']}{doubt}"
