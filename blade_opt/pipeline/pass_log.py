"""Writing a graph to the dump after each pass that changed it."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from torch import fx

from blade_opt.ir.nodes import origin, tensors_in, value

AfterPass = Callable[[str, fx.Graph], None]


class PassLog:
    """Files are numbered in the order of writing, as `007_region_1_simplify.txt`."""

    def __init__(self, dump_dir: Path | None) -> None:
        self._folder = dump_dir and dump_dir / "passes"
        self._numbers = count()

    def follow(self, name: str, graph: fx.Graph | None = None) -> AfterPass:
        """What to call after each pass on one graph. Nothing is written while it equals `graph`."""
        folder = self._folder
        if folder is None:
            return lambda step, graph: None
        last = listing(graph) if graph else ""

        def after(step: str, graph: fx.Graph) -> None:
            nonlocal last
            if (text := listing(graph)) != last:
                folder.mkdir(exist_ok=True)
                path = folder / f"{next(self._numbers):03}_{name}_{step}.txt"
                path.write_text(last := text, encoding="utf-8")

        return after


def listing(graph: fx.Graph) -> str:
    """One line for each node, with its dtypes, its sizes and its place in the user's model."""
    return "".join(map(_line, graph.nodes))


def _line(node: fx.Node) -> str:
    arguments = [*map(repr, node.args), *(f"{key}={item!r}" for key, item in node.kwargs.items())]
    target = node.target if hasattr(node.target, "_schema") else None
    call = f"{target or getattr(node.target, '__name__', node.op)}({', '.join(arguments)})"
    types = [f"{fake.dtype}{list(fake.shape)}" for fake in tensors_in(value(node))]
    remarks = filter(None, [*types, origin(node).module, origin(node).source])
    return f"{node.name} = {call}  # {' '.join(remarks)}\n"
