"""Laying the `shapes` option over the ranges that the samples showed."""

from blade_opt.calls import Shapes
from blade_opt.config import Shape, ShapeOverride
from blade_opt.errors import ConfigError, suggest
from blade_opt.ir.sizes import Range
from blade_opt.shape_infer.observed import Group, Observed


def set_ranges(observed: Observed, entries: tuple[dict[str, ShapeOverride], ...]) -> None:
    """Gives each group its ranges: one per entry that names an input of it, or the samples'."""
    known = {name for example in observed.examples for name in example.call.names}
    for name in (name for entry in entries for name in entry):
        if name not in known:
            raise ConfigError(f"shapes: no input is named {name!r}. {suggest(name, known)}")
    takers = [_takers(entry, list(observed.groups.values())) for entry in entries]
    for group in observed.groups.values():
        relevant = [entry for entry, groups in zip(entries, takers) if group in groups]
        group.declared = bool(relevant)
        overridden = dict.fromkeys(_overridden(group, entry) for entry in relevant)
        group.ranges = list(overridden) or [group.seen_range()]


def _takers(entry: dict[str, ShapeOverride], groups: list[Group]) -> list[Group]:
    """Where an input has several ranks, the groups of the entry's rank. A misfit raises later."""

    def fits(group: Group) -> bool:
        call = group.examples[0].call
        stated = ((entry.get(name), len(shape)) for name, shape in zip(call.names, call.shapes))
        return all(
            len(shape) == rank
            for given, rank in stated
            if given
            for shape in (given.min, *given.opt, given.max)
            if shape is not None
        )

    named = [group for group in groups if entry.keys() & set(group.examples[0].call.names)]
    return list(filter(fits, named)) or named


def _overridden(group: Group, entry: dict[str, ShapeOverride]) -> Range:
    seen, names = group.seen_range(), group.examples[0].call.names
    lows, highs, opts = [], [], []
    for index in range(len(names)):
        # An input shaped like a named one in every sample, such as its mask, follows it.
        twins = [i for i in range(len(names)) if all(s[i] == s[index] for s in group.counts)]
        name = next((names[i] for i in [index, *twins] if names[i] in entry), names[index])
        given = entry.get(name, ShapeOverride())
        low, high = _extent(name, given, seen.min[index], seen.max[index])
        lows.append(low)
        highs.append(high)
        opts.append(given.opt)
    extent = Range(tuple(lows), tuple(highs), ())
    frequent = [shapes for shapes in seen.opt if extent.holds(shapes)] or [_clamp(seen, extent)]
    count = max(map(len, opts))
    if count:
        frequent = [
            tuple(
                opt[min(k, len(opt) - 1)] if opt else rest for opt, rest in zip(opts, frequent[0])
            )
            for k in range(count)
        ]
    return Range(extent.min, extent.max, tuple(dict.fromkeys(frequent)))


def _clamp(seen: Range, extent: Range) -> Shapes:
    return tuple(
        tuple(min(max(size, low), high) for size, low, high in zip(*shapes))
        for shapes in zip(seen.opt[0], extent.min, extent.max)
    )


def _extent(name: str, given: ShapeOverride, low: Shape, high: Shape) -> tuple[Shape, Shape]:
    labelled = [("min", given.min), *(("opt", shape) for shape in given.opt), ("max", given.max)]
    stated = [(label, shape) for label, shape in labelled if shape is not None]
    for label, shape in stated:
        if len(shape) != len(low):
            raise ConfigError(
                f"shapes.{name}.{label} is {list(shape)}, of rank {len(shape)}, "
                f"but the samples give {name} rank {len(low)}."
            )
    low = given.min or tuple(map(min, zip(low, *given.opt)))
    high = given.max or tuple(map(max, zip(high, *given.opt)))
    ordered = [(("min", low), ("max", high))]
    ordered += [(("min", low), ("opt", opt)) for opt in given.opt]
    ordered += [(("opt", opt), ("max", high)) for opt in given.opt]
    for (lower_label, lower), (upper_label, upper) in ordered:
        if any(a > b for a, b in zip(lower, upper)):
            partly = "" if given.min and given.max else " (the samples supply what is not given)"
            raise ConfigError(
                f"shapes.{name}: {lower_label} {list(lower)} is above "
                f"{upper_label} {list(upper)}{partly}."
            )
    return low, high
