"""The causal graph, on networkx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scmlang.ir.program import Variables, parents

if TYPE_CHECKING:
    import networkx as nx


def causal_graph(variables: Variables) -> nx.DiGraph:
    import networkx as nx

    graph = nx.DiGraph()
    graph.add_nodes_from((name, {"kind": each.role}) for name, each in variables.items() if each.visible)
    graph.add_edges_from([(parent, name) for name in graph for parent in parents(variables, name)])
    return nx.freeze(graph)
