"""The independences among measured variables that a graph implies."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import networkx as nx


class Independence(NamedTuple):
    first: str
    second: str
    """It is no ancestor of the first."""
    given: tuple[str, ...]


def implied_independences(
    graph: nx.DiGraph, measured: Collection[str], selected: Collection[str] = ()
) -> Iterator[Independence]:
    """One for each pair that anything measured can separate: given the later one's parents, if those are measured."""
    place = {name: at for at, name in enumerate(graph)}
    order = [
        name
        for name in nx.lexicographical_topological_sort(graph, place.__getitem__)
        if name in measured and name not in selected
    ]
    for at, second in enumerate(order):
        parents = tuple(graph.predecessors(second))
        for first in (each for each in order[:at] if each not in parents):
            if not selected and all(each in measured for each in parents):
                yield Independence(first, second, parents)
            elif (
                given := nx.find_minimal_d_separator(
                    graph, first, second, included=set(selected), restricted={*measured, *selected}
                )
            ) is not None:
                yield Independence(first, second, tuple(sorted(given, key=place.__getitem__)))
