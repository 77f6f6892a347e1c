"""What a stream of calls showed: its shapes, and a bounded set of the calls themselves."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from blade_opt.calls import Call, Kind, Shapes, repeats_in, volume
from blade_opt.ir.sizes import Range, hull
from blade_opt.shape_infer.watching import Watch

MAX_KINDS = 16
MAX_HOT_SHAPES = 4
_HOT_SHARE = 0.05  # of the calls; if no shape has that, the median one stands for all
_MAX_COUNTED_SHAPES = 4096
_MAX_PATHS = 8
_MAX_DATA_SIZES = 4
_FIRST_CALLS = 2


@dataclass(eq=False)
class Example:
    """A kept call."""

    call: Call
    watch: Watch | None = None


@dataclass(eq=False)
class Group:
    """The calls of one kind."""

    counts: Counter[Shapes] = field(default_factory=Counter)
    ranges: list[Range] = field(default_factory=list)
    declared: bool = False  # whether the user set the ranges
    _seen: int = 0
    _roles: dict[Hashable, tuple[float, Example]] = field(default_factory=dict)

    @property
    def examples(self) -> list[Example]:
        """The extremes, the most frequent shapes, and one for each branch."""
        return list(dict.fromkeys(example for _, example in self._roles.values()))

    @property
    def branches(self) -> list[Example]:
        kept = [example for role, (_, example) in self._roles.items() if _is_role(role, "path")]
        return kept or self.examples[:1]

    def add(self, call: Call, watch: Watch | None = None) -> None:
        shapes = call.shapes
        if len(self.counts) >= _MAX_COUNTED_SHAPES and shapes not in self.counts:
            self.counts = Counter(dict(self.counts.most_common(_MAX_COUNTED_SHAPES // 2)))
        self.counts[shapes] += 1
        claims = self._claims(call, watch)
        self._seen += 1
        won = [role for role, score in claims.items() if self._beats(role, score)]
        if won:
            example = Example(call.copy(), watch)
            self._roles.update({role: (claims[role], example) for role in won})

    def _beats(self, role: Hashable, score: float) -> bool:
        return role not in self._roles or score > self._roles[role][0]

    def _claims(self, call: Call, watch: Watch | None) -> dict[Hashable, float]:
        """The roles that the call could fill, each with how well."""
        shapes = call.shapes
        claims: dict[Hashable, float] = {("first", min(self._seen, _FIRST_CALLS - 1)): 0}
        claims["repeats", bool(repeats_in(call.leaves))] = 0
        extremes = {(i, d): size for i, shape in enumerate(shapes) for d, size in enumerate(shape)}
        if watch is not None:
            extremes.update({(-1, i): n for i, n in enumerate(watch.data_sizes[:_MAX_DATA_SIZES])})
            extremes[-2, 0] = sum(watch.data_sizes)
            if sum(_is_role(role, "path") for role in self._roles) < _MAX_PATHS:
                claims["path", watch.path] = 0
        for place, size in extremes.items():
            claims["max", place], claims["min", place] = size, -size
        hot = [each for each, _ in self.counts.most_common(MAX_HOT_SHAPES)]
        for role in [role for role in self._roles if _is_role(role, "hot")]:
            if role[1] not in hot:  # type: ignore[index]
                del self._roles[role]
        if shapes in hot:
            claims["hot", shapes] = 0
        return claims

    def seen_range(self) -> Range:
        """From the smallest to the largest of each size, with the most frequent shapes as `opt`."""
        points = [example.call.shapes for example in self.examples]
        ranked = self.counts.most_common(MAX_HOT_SHAPES)
        stands_out = ranked[0][1] > max(1, _HOT_SHARE * self._seen)
        if not stands_out and len(self.counts) > MAX_HOT_SHAPES:
            by_volume = sorted(self.counts, key=volume)
            return hull(points, [by_volume[len(by_volume) // 2]])
        return hull(points, [shapes for shapes, count in ranked if count * 4 >= ranked[0][1]])


def _is_role(role: Hashable, name: str) -> bool:
    return isinstance(role, tuple) and role[0] == name


@dataclass
class Observed:
    """The calls of one function, grouped by kind."""

    groups: dict[Kind, Group] = field(default_factory=dict)
    overflowed: bool = False  # more kinds came than are kept

    def add(self, call: Call, watch: Watch | None = None) -> None:
        kind = call.kind
        if kind in self.groups or len(self.groups) < MAX_KINDS:
            self.groups.setdefault(kind, Group()).add(call, watch)
        else:
            self.overflowed = True

    @property
    def examples(self) -> list[Example]:
        return [example for group in self.groups.values() for example in group.examples]

    @property
    def hot_calls(self) -> list[Call]:
        """For each kind the real calls at its most frequent shapes, or else its first."""
        calls = []
        for group in self.groups.values():
            real = {example.call.shapes: example.call for example in group.examples}
            hot = dict.fromkeys(shapes for extent in group.ranges for shapes in extent.opt)
            calls += [real[each] for each in hot if each in real] or [group.examples[0].call]
        return calls
