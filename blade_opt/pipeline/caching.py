"""The engine cache: placing a stretch from an earlier run's entry, or else making that entry."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from blade_opt.calls import shapes_of
from blade_opt.compare import Tolerance
from blade_opt.ir.guards import Guard, guard_of
from blade_opt.ir.nodes import calls_in, origin, placeholders, tensors_in, value
from blade_opt.ir.program import held_by
from blade_opt.ir.region import Region
from blade_opt.ir.sizes import ranges_of, sizes_of
from blade_opt.passes.arithmetic import tf32_use
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.entries import Entries, is_lasting
from blade_opt.pipeline.placement import place
from blade_opt.runtime.stretch import Stretch
from blade_opt.saving.archive import SavedFileError
from blade_opt.saving.files import Input
from blade_opt.saving.stretches import pack_stretch, unpack_stretch
from blade_opt.saving.tensors import content_digest

_PLAN_LISTS = ("placements", "kept_precise", "notes")  # what placing a stretch adds to
# The ranges stand for `shapes`, and the others do not change what is built.
_NOT_IN_KEY = ("shapes", "on_miss", "cache_dir", "cache_limit", "dump_dir")


def place_all(region: Region, parts: list[Part], context: Context) -> tuple[list[Stretch], Guard]:
    """The region's stretches, and what their rewrites and conversion assumed of its sizes."""
    placer = _Placer(region, context)
    keys = list(map(placer.key, parts))  # before any conversion ties one size to another
    stretches = []
    for part, key in zip(parts, keys):
        stretches.append((key and placer.recall(part, key)) or placer.build(part, key))
        if context.session.graphs:
            stretches[-1].warm_inputs = {shapes_of(each): each for each in part.samples}
        context.steps.finish_one()
    return stretches, placer.late_guard()


class _Placer:
    def __init__(self, region: Region, context: Context) -> None:
        self._region, self._context, self._plan = region, context, context.session.plan
        self._known_guards = len(region.env.guards) if region.env else 0
        self._recalled: list[str] = []  # the conditions that came with entries
        self._entries = None
        if not (context.dry_run or context.debugging):
            self._entries = Entries.of(
                context.config, context.device, context.backends, self._plan.note
            )

    def late_guard(self) -> Guard:
        fakes = value(placeholders(self._region.graph))
        added = guard_of(fakes, self._region.env, since=self._known_guards).conditions
        return Guard(tuple(dict.fromkeys([*self._recalled, *added])))

    def key(self, part: Part) -> str | None:
        """None where an entry cannot stand for a build."""
        if self._entries is None or not part.samples:
            return None
        return self._entries.key(_problem(self._region, part, self._context))

    def recall(self, part: Part, key: str) -> Stretch | None:
        assert self._entries is not None
        return self._entries.read(key, _weights(part), partial(self._unpack, part))

    def _unpack(self, part: Part, saved: dict[str, Any], source: Input) -> Stretch:
        context, packed = self._context, {**saved["stretch"], "graph": part.graph}
        stretch = unpack_stretch(packed, context.session, source.arrival(strict=True))
        self._check(stretch, part, saved["floor"])
        stretch.name = context.name("stretch")
        for cluster in (cluster for layout in stretch.layouts for cluster in layout.clusters):
            cluster.name = context.name(cluster.backend)
        self._plan.placements += [replace(p, stretch=stretch.name) for p in saved["placements"]]
        self._plan.kept_precise += saved["kept_precise"]
        for note in saved["notes"]:
            self._plan.note(note)
        context.floor = max(context.floor, saved["floor"])
        self._recalled += saved["guard"].conditions
        return stretch

    def _check(self, stretch: Stretch, part: Part, floor: float) -> None:
        tolerance, expected = (
            Tolerance(self._context.config.tolerance, floor),
            part.run_on_samples(),
        )
        for layout in stretch.layouts:
            if layout.engines and (problem := part.check(layout, expected, tolerance).problem):
                raise SavedFileError(f"on these samples, {problem}")

    def build(self, part: Part, key: str | None) -> Stretch:
        context = self._context
        before = {name: len(getattr(self._plan, name)) for name in _PLAN_LISTS}
        floor, context.floor = context.floor, 0.0
        stretch = place(part, context)
        left = (each for layout in stretch.layouts for each in layout.fallbacks)
        added = {name: getattr(self._plan, name)[count:] for name, count in before.items()}
        if self._entries and key and is_lasting(left, added["placements"]):
            # The whole guard so far, since this stretch may rely on what an earlier one assumed.
            entry = {**added, "floor": context.floor, "guard": self.late_guard()}
            self._entries.write(key, _weights(part), partial(_pack, stretch, entry))
        context.floor = max(floor, context.floor)
        return stretch


def _pack(stretch: Stretch, entry: dict[str, Any]) -> dict[str, Any]:
    return {**entry, "stretch": {**pack_stretch(stretch), "graph": None}}


def _weights(part: Part) -> list[torch.Tensor]:
    return list(held_by(part.graph).values())


def _problem(region: Region, part: Part, context: Context) -> dict[str, Any]:
    inputs = placeholders(part.graph)
    calibrated = context.config.precision in ("fp8", "int8")
    return {
        "graph": part.graph,
        "modules": [origin(node).modules for node in calls_in(part.graph)],
        "labels": [node.meta.get("label") for node in inputs],
        "dtypes": [fake.dtype for fake in value(inputs)],
        "sizes": [str(sizes_of(fake)) for fake in tensors_in(value(list(part.graph.nodes)))],
        "region": [str(sizes_of(fake)) for fake in value(placeholders(region.graph))],
        "guards": region.guards,
        "ranges": ranges_of(inputs, part.bounds),
        "sampled": list(map(shapes_of, part.samples)),
        "samples": calibrated and [list(map(content_digest, each)) for each in part.samples],
        "options": {k: v for k, v in vars(context.config).items() if k not in _NOT_IN_KEY},
        "tf32": tf32_use(part.graph),
    }
