"""A region: one straight-line graph, and what is known of the calls that it serves."""

from dataclasses import dataclass, field

from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from blade_opt.calls import Call, Kind, Shapes
from blade_opt.ir.guards import Guard
from blade_opt.ir.sizes import Bounds
from blade_opt.structure import Structure


@dataclass(eq=False)
class Region:
    graph: fx.Graph  # from the leaves of a call to the leaves of its result
    kind: Kind
    output: Structure
    guards: list[Guard]  # any one admits a call
    env: ShapeEnv | None
    writes: bool  # to its inputs or to the module's state
    layouts: (
        list[tuple[int, ...] | None] | None
    )  # the inputs' orders, if the result depends on them
    samples: list[Call] = field(default_factory=list)
    bounds: list[Bounds] = field(default_factory=list)

    def admits(self, shapes: Shapes) -> bool:
        return any(guard.holds(shapes) for guard in self.guards)
