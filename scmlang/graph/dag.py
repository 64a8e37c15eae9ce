"""The causal graph, on networkx."""

from __future__ import annotations

import networkx as nx

from scmlang.ir.program import Variables, parents


def causal_graph(variables: Variables) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from((name, {"kind": each.role}) for name, each in variables.items() if each.visible)
    graph.add_edges_from([(parent, name) for name in graph for parent in parents(variables, name)])
    return nx.freeze(graph)
