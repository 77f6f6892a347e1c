"""Where the boxes and arrows of each fold go."""

from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx

from blade_opt.debug.folding import Box

WIDTH, BOX_WIDTH, BOX_HEIGHT = 560, 168, 38
_COLUMNS, _GAP, _ROW = 3, 12, 56


@dataclass
class Placed:
    box: Box
    x: float  # of the top left corner
    y: float
    width: float


@dataclass
class View:
    """The inside of one fold."""

    box: Box
    trail: list[Box]  # the folds around it, outermost first
    placed: list[Placed]
    arrows: list[str]  # SVG paths
    height: float


def views(box: Box, trail: tuple[Box, ...] = ()) -> Iterator[View]:
    yield _view(box, list(trail))
    for child in box.children:
        if child.children:
            yield from views(child, (*trail, box))


def _view(box: Box, trail: list[Box]) -> View:
    owners = {inner: child for child in box.children for inner in child.inside}
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from(box.children)
    graph.add_edges_from(
        (owners[source], owner)
        for inner, owner in owners.items()
        for source in inner.reads
        if owners.get(source, owner) is not owner
    )
    rows = [
        layer[start : start + _COLUMNS]
        for layer in nx.topological_generations(graph)
        for start in range(0, len(layer), _COLUMNS)
    ]
    placed: dict[Box, Placed] = {}
    for number, row in enumerate(rows):
        width = BOX_WIDTH * (2 if len(row) == 1 else 1.4 if len(row) == 2 else 1)
        left = (WIDTH - len(row) * (width + _GAP) + _GAP) / 2
        for column, child in enumerate(row):
            placed[child] = Placed(child, left + column * (width + _GAP), 4 + number * _ROW, width)
    arrows = [_arrow(placed[source], placed[reader]) for source, reader in graph.edges]
    return View(box, trail, list(placed.values()), arrows, len(rows) * _ROW)


def _arrow(source: Placed, reader: Placed) -> str:
    rows = (reader.y - source.y) / _ROW
    if rows > 1:  # around the side, so that it does not vanish behind the boxes between
        x0, x1 = source.x + source.width, reader.x + reader.width
        y0, y1 = source.y + BOX_HEIGHT / 2, reader.y + BOX_HEIGHT / 2
        side = min(WIDTH, max(x0, x1) + 20 + 10 * rows)
        return f"M{x0:.0f} {y0:.0f}C{side:.0f} {y0:.0f} {side:.0f} {y1:.0f} {x1:.0f} {y1:.0f}"
    x0, x1 = source.x + source.width / 2, reader.x + reader.width / 2
    return f"M{x0:.0f} {source.y + BOX_HEIGHT:.0f}L{x1:.0f} {reader.y:.0f}"
