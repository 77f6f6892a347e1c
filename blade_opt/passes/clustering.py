"""Grouping nodes into as few clusters as their dependencies allow."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from enum import Enum, auto

import networkx as nx


class Role(Enum):
    INSIDE = auto()  # may join a cluster
    OUTSIDE = auto()  # must run between clusters
    EITHER = auto()  # can be repeated on both sides, like arithmetic on sizes


def stages[Node: Hashable](dependencies: nx.DiGraph, roles: Mapping[Node, Role]) -> dict[Node, int]:
    """Numbers the nodes so that no edge goes down: odd inside clusters, even between them.

    A node's number is the least that its inputs allow. So nodes with one number form a cluster
    that no path leaves and re-enters, independent branches share a cluster, and no partition has
    fewer clusters. The result depends on the edges alone, and takes time linear in them.
    """
    numbers: dict[Node, int] = {}
    for node in nx.topological_sort(dependencies):
        number = max((numbers[given] for given in dependencies.predecessors(node)), default=0)
        if roles[node] is not Role.EITHER and number % 2 != (roles[node] is Role.INSIDE):
            number += 1
        numbers[node] = number
    return numbers


def clusters[Node: Hashable](
    numbers: Mapping[Node, int], roles: Mapping[Node, Role]
) -> list[list[Node]]:
    """The clusters in the order they run, each in the order of `roles`."""
    members = defaultdict(list)
    for node, role in roles.items():
        if role is Role.INSIDE:
            members[numbers[node]].append(node)
    return [members[number] for number in sorted(members)]
