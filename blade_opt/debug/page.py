"""`report.html`: one page without scripts, in which the template escapes every name."""

from collections import Counter
from typing import Any

import jinja2

from blade_opt.debug import picture, plot
from blade_opt.debug.folding import fold_plan
from blade_opt.plan import Cluster, Plan, Seen


def render_page(plan: Plan, data: dict[str, Any]) -> str:
    """`data` is the plan's report."""
    views = list(picture.views(fold_plan(plan)))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("blade_opt.debug"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(picture=picture, frame=plot)
    # Anchors are numbers, so that no name of the user's reaches an id or a link.
    anchors = {view.box: index for index, view in enumerate(views)}
    opened = {view.box.label: anchors[view.box] for view in views if view.box.is_cluster}
    cards = [
        {
            **facts,
            "view": opened.get(cluster.name, 0),
            "lines": Counter(zip(facts["sources"], cluster.ops)),
            "plot": _cluster_plot(cluster),
        }
        for cluster, facts in zip(plan.clusters, data["clusters"])
    ]
    return environment.get_template("report.html").render(
        data,
        views=views,
        anchors=anchors,
        cards=sorted(cards, key=lambda card: -(card["milliseconds"] or 0)),
        inputs_plot=plot.plot(plan.ranges or [plan.inputs], plan.sampled, plan.outside),
    )


def _cluster_plot(cluster: Cluster) -> plot.Plot | None:
    names = [each.name for each in cluster.inputs]
    return plot.plot([cluster.inputs], [Seen(dict(zip(names, each)), 1) for each in cluster.seen])
