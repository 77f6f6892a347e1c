"""Where the shapes that were seen lie within their ranges, along the two sizes that vary first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from blade_opt.plan import Seen, TensorRange

LEFT, RIGHT, TOP, BOTTOM = 56, 400, 14, 134
Place = tuple[str, int, int]  # an input's name, its rank and a dimension


@dataclass
class Axis:
    place: Place
    low: int
    high: int

    @property
    def label(self) -> str:
        return f"{self.place[0]}[{self.place[2]}]"

    def share(self, sizes: dict[Place, int]) -> float:
        return (sizes.get(self.place, self.low) - self.low) / (self.high - self.low)


@dataclass
class Dot:
    x: float
    y: float
    radius: float
    seen: Seen
    outside: bool


@dataclass
class Plot:
    axes: list[Axis]
    areas: list[tuple[float, float, float, float]]  # left, bottom, right, top
    dots: list[Dot]


def plot(
    ranges: Sequence[Sequence[TensorRange]], inside: Sequence[Seen], outside: Sequence[Seen] = ()
) -> Plot | None:
    """None if no size varies."""
    corners = [
        [_sizes({each.name: getattr(each, end) for each in entry}) for end in ("min", "max")]
        for entry in ranges
    ]
    points = [_sizes(seen.shapes) for seen in (*inside, *outside)]
    axes = _axes([*(corner for pair in corners for corner in pair), *points])
    if not axes:
        return None

    def at(sizes: dict[Place, int]) -> tuple[float, float]:
        up = axes[1].share(sizes) if len(axes) > 1 else 0.0
        return round(LEFT + axes[0].share(sizes) * (RIGHT - LEFT)), round(
            BOTTOM - up * (BOTTOM - TOP)
        )

    most = max((seen.calls for seen in (*inside, *outside)), default=1)
    dots = [
        Dot(*at(sizes), round(2.5 + 3 * math.sqrt(seen.calls / most), 1), seen, i >= len(inside))
        for i, (seen, sizes) in enumerate(zip((*inside, *outside), points))
    ]
    return Plot(axes, [(*at(low), *at(high)) for low, high in corners], dots)


def _sizes(shapes: dict[str, list[int]]) -> dict[Place, int]:
    return {
        (name, len(shape), dim): size
        for name, shape in shapes.items()
        for dim, size in enumerate(shape)
    }


def _axes(points: list[dict[Place, int]]) -> list[Axis]:
    """Sizes that always move together, such as those of ids and their mask, count once."""
    axes: dict[tuple[int | None, ...], Axis] = {}
    for place in dict.fromkeys(place for point in points for place in point):
        sizes = [point[place] for point in points if place in point]
        if min(sizes) < max(sizes):
            key = tuple(point.get(place) for point in points)
            axes.setdefault(key, Axis(place, min(sizes), max(sizes)))
    return list(axes.values())[:2]
