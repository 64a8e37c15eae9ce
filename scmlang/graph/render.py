"""A diagram as DOT, Mermaid, SVG, PNG or PDF. Users' text stays text in each."""

from __future__ import annotations

import re

from scmlang import files, limits
from scmlang.errors import ScmError
from scmlang.files import PathLike
from scmlang.graph.diagram import Diagram

FORMATS = {".svg": "svg", ".png": "png", ".pdf": "pdf", ".dot": "dot", ".gv": "dot"} | dict.fromkeys(
    (".mmd", ".mermaid", ".md"), "mermaid"
)

_INK, _FAINT, _CUT, _SOFT = "#37474f", "#90a4ae", "#c62828", "#e08600"
_NODES = {
    "endogenous": {"fillcolor": "#e3f2fd", "color": _INK},
    "exogenous": {"fillcolor": "#ffffff", "color": _FAINT, "style": "filled,dashed"},
    "latent": {"fillcolor": "#e0e0e0", "color": _INK, "style": "filled,dashed"},
    "copy": {"fillcolor": "#ede7f6", "color": "#5e35b1"},
    "observed": {"fillcolor": "#a5d6a7", "color": _INK, "penwidth": "2"},
    "noise": {"fillcolor": "#ffffff", "color": _FAINT, "shape": "plaintext", "fontsize": "11", "height": "0.2"},
    "hard": {"fillcolor": "#ffcdd2", "color": _CUT, "shape": "box", "penwidth": "2"},
    "soft": {"fillcolor": "#ffecb3", "color": _SOFT, "shape": "box", "style": "filled,rounded", "penwidth": "2"},
}
_EDGES = {
    "plain": {},
    "cut": {"color": _CUT, "style": "dashed", "arrowhead": "tee"},
    "added": {"color": _SOFT, "penwidth": "2"},
    "noise": {"color": _FAINT, "style": "dashed"},
}
_MERMAID_SHAPES = {"hard": "[%s]", "soft": "(%s)"}
_MERMAID_ARROWS = {"plain": "-->", "cut": "-.-x", "added": "==>", "noise": "-.->"}
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_MERMAID_WORDS = re.compile(
    r"(end|graph|subgraph|flowchart|style|linkStyle|class|click|call|href|default|direction|interpolate|acc|[ox]$|n\d+_$)",
    re.IGNORECASE,
)
_MANY_EDGES = 400


def format_of(path: PathLike) -> str:
    if files.extension(path) not in FORMATS:
        raise ScmError(f"cannot draw to {path}: use the extension .svg, .png, .pdf, .dot or .mmd (Mermaid)")
    return FORMATS[files.extension(path)]


def save(picture: Diagram, path: PathLike) -> None:
    content = render(picture, format_of(path))
    files.write_bytes(path, b"```mermaid\n%b```\n" % content if files.extension(path) == ".md" else content)


def render(picture: Diagram, format_: str) -> bytes:
    if format_ in ("dot", "mermaid"):
        return (dot(picture) if format_ == "dot" else mermaid(picture)).encode()
    if max(len(picture.edges), len(picture.nodes)) > limits.DRAWN_EDGES:
        raise ScmError(f"a picture may have at most {limits.DRAWN_EDGES:,} nodes and as many edges; write .dot instead")
    import pygraphviz

    graph = pygraphviz.AGraph(string=dot(picture))
    engine = "dot"
    if len(picture.edges) > _MANY_EDGES:
        # Layered layout takes minutes on a large, dense graph.
        engine = "sfdp" if len(picture.edges) > 2 * len(picture.nodes) else "dot"
        graph.graph_attr.update(nslimit="1", mclimit="0.2", splines="line")
    if format_ == "png":
        graph.graph_attr.update(dpi="144", size="50,50")
    return graph.draw(format=format_, prog=engine)


def _identifiers(picture: Diagram, reserved: re.Pattern[str]) -> dict[str, str]:
    return {
        node.name: node.name if _PLAIN_NAME.fullmatch(node.name) and not reserved.match(node.name) else f"n{at}_"
        for at, node in enumerate(picture.nodes)
    }


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text[:200])


def dot(picture: Diagram) -> str:
    import graphviz

    def label(*lines: str) -> str:
        escaped = (graphviz.escape(_printable(line).replace("&", "&amp;")) for line in lines if line)
        return graphviz.nohtml(r"\n".join(escaped))

    text = {"fontname": "Helvetica", "fontcolor": "#263238"}
    graph = graphviz.Digraph(
        "model",
        graph_attr={"rankdir": "LR" if len(picture.nodes) <= 6 else "TB", "pad": "0.2"},
        node_attr={"style": "filled", "fontsize": "13", **text},
        edge_attr={"color": _INK, "fontsize": "11", "arrowsize": "0.8", **text},
    )
    ids = _identifiers(picture, re.compile(r"n\d+_$"))
    for node in picture.nodes:
        graph.node(ids[node.name], label(node.title, node.caption), **_NODES[node.look])
    for edge in picture.edges:
        style = _EDGES[edge.look] | ({"penwidth": str(edge.width)} if edge.width else {})
        graph.edge(ids[edge.parent], ids[edge.child], label(f" {edge.label}") if edge.label else None, **style)
    return graph.source


def mermaid(picture: Diagram) -> str:
    def label(*lines: str) -> str:
        escaped = (
            re.sub(r"[^\w .,=+-]|(?<!\w)_", lambda match: f"#{ord(match[0])};", _printable(line))
            for line in lines
            if line
        )
        return '"' + "<br>".join(escaped) + '"'

    ids = _identifiers(picture, _MERMAID_WORDS)
    lines = ["flowchart LR"]
    for node in picture.nodes:
        shape = _MERMAID_SHAPES.get(node.look, "([%s])") % label(node.title, node.caption)
        lines.append(f"  {ids[node.name]}{shape}:::{node.look}")
    for edge in picture.edges:
        weight = f"|{label(edge.label)}|" if edge.label else ""
        lines.append(f"  {ids[edge.parent]} {_MERMAID_ARROWS[edge.look]}{weight} {ids[edge.child]}")
    lines += [f"  linkStyle {at} stroke-width:{edge.width}px" for at, edge in enumerate(picture.edges) if edge.width]
    for look in dict.fromkeys(node.look for node in picture.nodes):
        style = _NODES[look]
        dashes = ",stroke-dasharray:4" * ("dashed" in style.get("style", ""))
        lines.append(f"  classDef {look} fill:{style['fillcolor']},stroke:{style['color']},color:#263238{dashes}")
    return "\n".join(lines) + "\n"
