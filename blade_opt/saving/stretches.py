"""Stretches as data, for saved files and for the cache."""

from dataclasses import replace
from typing import Any

from blade_opt.plan import Reason
from blade_opt.runtime.session import Session
from blade_opt.runtime.stretch import Layout, Stretch
from blade_opt.saving.engines import Arrival, UnusableError, pack_engine


def pack_stretch(stretch: Stretch) -> dict[str, Any]:
    layouts = list(dict.fromkeys([stretch.torch_layout, *stretch.layouts]))
    return {
        "name": stretch.name,
        "graph": stretch.torch_layout.graph,
        "layouts": [_pack_layout(layout, stretch.torch_layout) for layout in layouts],
        "choices": {shapes: layouts.index(layout) for shapes, layout in stretch.choices.items()},
        "dtypes": stretch.dtypes,
        "hot": stretch.hot,
    }


def _pack_layout(layout: Layout, plain: Layout) -> dict[str, Any]:
    return {
        "backend": layout.backend,
        "graph": None if layout.graph is plain.graph else layout.graph,
        "engines": [pack_engine(c.backend, e) for c, e in zip(layout.clusters, layout.engines)],
        "clusters": [replace(cluster, calls=0) for cluster in layout.clusters],
        "fallbacks": layout.fallbacks,
    }


def unpack_stretch(saved: dict[str, Any], session: Session, arrival: Arrival) -> Stretch:
    layouts: list[Layout] = []
    for each in saved["layouts"]:
        try:
            pairs = zip(each["clusters"], each["engines"], strict=True)
            engines = [arrival.engine(cluster.backend, engine) for cluster, engine in pairs]
        except UnusableError as error:
            layouts.append(layouts[0])
            session.plan.fallbacks += [
                replace(left, reason=Reason.NO_BACKEND, detail=str(error))
                for left in layouts[0].fallbacks
            ]
        else:
            graph = each["graph"] or saved["graph"]
            layouts.append(
                Layout(each["backend"], graph, engines, each["clusters"], each["fallbacks"])
            )
    choices = {shapes: layouts[index] for shapes, index in saved["choices"].items()}
    return Stretch(saved["name"], session, layouts[0], choices, saved["dtypes"], saved["hot"])
