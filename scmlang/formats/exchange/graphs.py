"""networkx graphs, and the files that come by way of them: DOT, GML and GraphML."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import networkx as nx

from scmlang.errors import ScmError, Source
from scmlang.formats.exchange.linear import equations_of
from scmlang.formats.exchange.sketch import Sketch, on_one_line
from scmlang.graph.dag import causal_graph
from scmlang.graph.render import without_engine_chatter
from scmlang.ir.intervene import realize
from scmlang.ir.program import MARKS, Program

_SERIAL = re.compile(r"n?\d+")
_YES, _NO = ("1", "yes", "true"), ("0", "no", "false")
_ARROWS = {"forward": "->", "back": "<-", "both": "<->", "bidirected": "<->"}
_DOT_ENDS = {"forward": (False, True), "back": (True, False), "both": (True, True), "none": (False, False)}
_NO_HEAD, _OPEN_HEAD = re.compile("(?:none)+"), re.compile(".*dot")


def from_networkx(graph: nx.Graph, origin: str = "the graph", title: str | None = None) -> Program:
    """`title` is the attribute that holds a node's name, if that is not the node itself."""
    names = {node: on_one_line(own.get(title, node)) for node, own in graph.nodes(data=True)}
    sketch = Sketch(origin)
    for node, own in graph.nodes(data=True):
        name, flags = names[node], {key: str(value).lower() for key, value in own.items()}
        if name in sketch.parents:
            raise ScmError(f"{origin} has two nodes named `{name}`")
        sketch.node(name)
        if flags.get("kind") == "exogenous":
            sketch.roles[name] = "exogenous"
        elif (
            flags.get("kind") == "latent"
            or flags.get("observed") in _NO
            or any(flags.get(key) in _YES for key in ("latent", "unobserved"))
        ):
            sketch.roles[name] = "latent"
        for mark in (each for each in MARKS if flags.get(each) in _YES):
            sketch.marks.setdefault(mark, {})[name] = None
    for first, second in getattr(graph, "undirected_edges", ()):
        sketch.edge(names[first], "--", names[second])
    for first, second, own in graph.edges(data=True):
        usual = "bidirected" if own.get("type") == "bidirected" else "forward" * graph.is_directed()
        sketch.edge(names[first], _ARROWS.get(str(own.get("dir", usual)), "--"), names[second])
        if own.get("weight") not in (None, 1, "1", ""):
            sketch.left_out["the edges' weights (an adjacency matrix gives a linear model)"] = None
    return sketch.program()


def to_networkx(program: Program) -> nx.DiGraph:
    """A linear model's edges have their `weight`."""
    graph = nx.DiGraph(causal_graph(realize(program)))
    nx.set_node_attributes(
        graph, {name: "no" for name, kind in graph.nodes(data="kind") if kind != "endogenous"}, "observed"
    )
    for mark, names in program.marks.items():
        nx.set_node_attributes(graph, dict.fromkeys(names, "yes"), mark)
    with suppress(ScmError):
        slopes = {(parent, each.name): own for each in equations_of(program) for parent, own in each.slopes.items()}
        nx.set_edge_attributes(graph, slopes, "weight")
    return graph


def _parsed(origin: str, format_: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except MemoryError:
        raise
    except Exception as error:
        # networkx lets many kinds of error out of its readers.
        raise ScmError(f"{origin} is not valid {format_}: {str(error)[:200]}") from None


def _title(graph: nx.Graph) -> str | None:
    """Nodes that are only numbered go by their names or labels, if each has its own."""
    keys = ("name", "label") if all(_SERIAL.fullmatch(str(node)) for node in graph) else ()
    return next((key for key in keys if len({str(own) for _, own in graph.nodes(data=key) if own}) == len(graph)), None)


def read_gml(source: Source) -> Program:
    graph = _parsed(source.name, "GML", lambda: nx.parse_gml(source.text, label=None))
    return from_networkx(graph, source.name, "name" if _title(graph) == "name" else "label")


def read_graphml(content: bytes, origin: str) -> Program:
    graph = _parsed(origin, "GraphML", lambda: nx.parse_graphml(content))
    return from_networkx(graph, origin, _title(graph))


def _attributes(item: Any, *keys: str) -> dict[str, str]:
    """By name, as a listing of them would leave out the defaults that the file set."""
    return {key: value for key in keys if (value := item.attr[key])}


def _unescaped(label: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] in "nlr" else match[1], label)


def _as_drawn(edge: dict[str, str], is_directed: bool) -> str:
    """The direction that its heads show. A circle leaves that open."""
    ends = _DOT_ENDS.get(edge.get("dir", ""), (False, is_directed))
    shapes = [
        edge.get(key, "") if is_drawn else "none"
        for key, is_drawn in zip(("arrowtail", "arrowhead"), ends, strict=True)
    ]
    heads = tuple(not _NO_HEAD.fullmatch(shape) for shape in shapes)
    return (
        "none"
        if any(map(_OPEN_HEAD.fullmatch, shapes))
        else next(key for key, own in _DOT_ENDS.items() if own == heads)
    )


def read_dot(source: Source) -> Program:
    import pygraphviz

    with without_engine_chatter() as said:
        try:
            parsed = pygraphviz.AGraph(string=source.text)
        except (ValueError, LookupError):
            parsed = None
    if parsed is None or parsed.handle is None:
        cause = "".join(said).removeprefix("Error: ").strip()[:200] or "it has no graph"
        raise ScmError(f"{source.name} is not valid DOT: {cause}")
    graph = _parsed(source.name, "DOT", lambda: _from_dot(parsed))
    return from_networkx(graph, source.name, _title(graph))


def _from_dot(parsed: Any) -> nx.Graph:
    graph = nx.MultiDiGraph() if parsed.is_directed() else nx.MultiGraph()
    for node in parsed.nodes_iter():
        own = _attributes(node, "label", "spelling", "kind", "observed", "unobserved", "latent", *MARKS)
        label = _unescaped(own.get("label", "").replace(r"\N", str(node)))
        graph.add_nodes_from([(unquote(own.pop("spelling", "")) or str(node), own | {"label": label, "id": str(node)})])
    names = {own: node for node, own in graph.nodes(data="id")}
    for edge in parsed.edges_iter():
        own = _attributes(edge, "dir", "cut", "style", "arrowhead", "arrowtail")
        if not own.get("cut") and "invis" not in own.get("style", ""):
            graph.add_edge(names[edge[0]], names[edge[1]], dir=_as_drawn(own, parsed.is_directed()))
    return graph


def gml_text(program: Program) -> str:
    return "\n".join(nx.generate_gml(to_networkx(program))) + "\n"


def graphml_text(program: Program) -> str:
    return "\n".join(['<?xml version="1.0" encoding="UTF-8"?>', *nx.generate_graphml(to_networkx(program))]) + "\n"
