"""The engine cache: placing a stretch from an earlier run's entry, or else making that entry."""

import json
from dataclasses import replace
from typing import Any

import torch

from blade_opt.backends.base import Backend
from blade_opt.backends.tensorrt.library import load_library
from blade_opt.calls import shapes_of
from blade_opt.compare import Tolerance
from blade_opt.config import Config
from blade_opt.errors import summarize
from blade_opt.ir.guards import Guard, guard_of
from blade_opt.ir.nodes import calls_in, origin, placeholders, tensors_in, value
from blade_opt.ir.program import held_by
from blade_opt.ir.region import Region
from blade_opt.ir.sizes import ranges_of, sizes_of
from blade_opt.passes.arithmetic import tf32_use
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.context import Context
from blade_opt.pipeline.placement import place
from blade_opt.plan import Reason
from blade_opt.runtime.stretch import Stretch
from blade_opt.saving.archive import SavedFileError, digest
from blade_opt.saving.cache import Store, default_folder
from blade_opt.saving.files import MALFORMED, Input, Output
from blade_opt.saving.machine import describe_machine, source_digest, version_of
from blade_opt.saving.stretches import pack_stretch, unpack_stretch
from blade_opt.saving.tensors import content_digest
from blade_opt.saving.values import Encoder

HIT_NOTE = "Engines and timings came from the engine cache."
_LIBRARIES = ("onnx", "onnx-ir", "onnxscript", "onnx-graphsurgeon", "onnxruntime", "torchvision")
_PLAN_LISTS = ("placements", "kept_precise", "notes")  # what placing a stretch adds to
# The ranges stand for `shapes`, and the others do not change what is built.
_NOT_IN_KEY = ("shapes", "on_miss", "cache_dir", "cache_limit", "dump_dir")
# Another run may have more memory, more time or other samples.
PASSING = (Reason.BUILD_FAILED, Reason.OUT_OF_TIME, Reason.DISAGREES, Reason.NO_SAMPLE)


def store_for(config: Config) -> Store | None:
    """None if the cache is off, or if an entry could not stand for the build that is asked for."""
    if not config.cache_limit or config.dump_dir or callable(config.tolerance):
        return None
    return Store(
        (config.cache_dir or default_folder()) / "engines", int(config.cache_limit * 2**30)
    )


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
        self._store = None if context.dry_run or context.debugging else store_for(context.config)

    def late_guard(self) -> Guard:
        fakes = value(placeholders(self._region.graph))
        added = guard_of(fakes, self._region.env, since=self._known_guards).conditions
        return Guard(tuple(dict.fromkeys([*self._recalled, *added])))

    def key(self, part: Part) -> str | None:
        """None where an entry cannot stand for a build."""
        context = self._context
        if self._store is None or not part.samples:
            return None
        encoder = Encoder(digest)
        try:
            described = encoder.encode(
                [
                    _problem(self._region, part, context),
                    describe_tools(context.device, context.backends),
                ]
            )
        except SavedFileError:
            return None
        return digest(json.dumps([described, encoder.storages.entries]).encode())

    def recall(self, part: Part, key: str) -> Stretch | None:
        context = self._context
        assert self._store is not None
        try:
            if (file := self._store.open(key)) is None:
                return None
            with file:
                source = Input(file, context.device, _weights(part))
                saved = source.section("entry")
            packed = {**saved["stretch"], "graph": part.graph}
            stretch = unpack_stretch(packed, context.session, source.arrival(strict=True))
            self._check(stretch, part, saved["floor"])
        except (SavedFileError, OSError, *MALFORMED) as error:
            self._plan.note(f"An entry of the engine cache was built again: {summarize(error)}")
            return None
        stretch.name = context.name("stretch")
        for cluster in (cluster for layout in stretch.layouts for cluster in layout.clusters):
            cluster.name = context.name(cluster.backend)
        self._plan.placements += [replace(p, stretch=stretch.name) for p in saved["placements"]]
        self._plan.kept_precise += saved["kept_precise"]
        for note in (*saved["notes"], HIT_NOTE):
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
        reasons = {each.reason for layout in stretch.layouts for each in layout.fallbacks}
        if key and reasons.isdisjoint(PASSING):
            added = {name: getattr(self._plan, name)[count:] for name, count in before.items()}
            # The whole guard so far, since this stretch may rely on what an earlier one assumed.
            entry = {**added, "floor": context.floor, "guard": self.late_guard()}
            self._write(key, part, stretch, entry)
        context.floor = max(floor, context.floor)
        return stretch

    def _write(self, key: str, part: Part, stretch: Stretch, entry: dict[str, Any]) -> None:
        assert self._store is not None
        try:
            with self._store.writing(key) as file:
                output = Output(file, self._context.device, _weights(part))
                output.add("entry", {**entry, "stretch": {**pack_stretch(stretch), "graph": None}})
                output.finish(with_kernels=False)  # Triton's own cache has them
        except (SavedFileError, OSError) as error:
            self._plan.note(f"The engine cache was not written: {summarize(error)}")


def _weights(part: Part) -> list[torch.Tensor]:
    """An entry refers to these, so it holds only the weights that a backend made of them."""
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


def describe_tools(device: torch.device, backends: list[Backend]) -> dict[str, Any]:
    names = [backend.name for backend in backends]
    return {
        **describe_machine(device),
        **{name: version_of(name) for name in _LIBRARIES},
        "blade_opt": source_digest(),
        "backends": names,
        "tensorrt": "tensorrt" in names and load_library().version,
        "device": device,
        "threads": device.type == "cpu" and torch.get_num_threads(),
    }
