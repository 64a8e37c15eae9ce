"""dagitty's graphs."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from lark import Token, Tree

from scmlang import limits
from scmlang.errors import ModelError, Source
from scmlang.formats.exchange.parsing import numbers, parse, span_of
from scmlang.formats.exchange.sketch import Sketch, confounder_name, on_one_line
from scmlang.graph.dag import causal_graph
from scmlang.ir.intervene import realize
from scmlang.ir.printer import quote, show_number
from scmlang.ir.program import MARKS, Position, Program

_SYNONYMS = {"e": "exposure", "source": "exposure", "o": "outcome", "target": "outcome", "a": "adjusted"}
_SYNONYMS |= {"s": "selected", "l": "latent", "u": "latent", "unobserved": "latent"}
_LAYOUT = ("pos", "bb", "label", "style", "color")


def _text(token: Any) -> str:
    return on_one_line(re.sub(r'\\(["\\])', r"\1", token[1:-1]) if token.startswith('"') else token)


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.sketch = source, Sketch(source.name)

    def statements(self, tree: Tree[Token], depth: int = 0) -> list[str]:
        """Gives the nodes that they name."""
        if depth > limits.NESTING:
            raise ModelError.at(None, f"{self.source.name} is nested more than {limits.NESTING} levels deep")
        chains = (each for each in tree.children if isinstance(each, Tree) and each.data == "chain")
        return list(dict.fromkeys([name for chain in chains for name in self._chain(chain.children, depth)]))

    def _chain(self, parts: list[Any], depth: int) -> list[str]:
        attributes = parts.pop().children if getattr(parts[-1], "data", "") == "attributes" else []
        ends = [self._end(each, depth) for each in parts[::2]]
        position = None
        for key, *value in (each.children for each in attributes):
            word = _SYNONYMS.get(_text(key).lower(), _text(key).lower())
            if word == "pos" and value:
                position = self._position(value[0])
            elif word == "latent" and len(ends) == 1:
                self.sketch.roles.update(dict.fromkeys(ends[0], "latent"))
            elif word in MARKS and len(ends) == 1:
                self.sketch.marks.setdefault(word, {}).update(dict.fromkeys(ends[0]))
            elif word not in _LAYOUT:
                self.sketch.left_out[f"the attribute `{word}`"] = None
        if position and len(ends) == 1:
            self.sketch.positions.update(((name,), position) for name in ends[0])
        for arrow, (firsts, seconds) in zip(parts[1::2], itertools.pairwise(ends), strict=True):
            for first, second in itertools.product(firsts, seconds):
                self.sketch.edge(first, str(arrow), second, span_of(self.source, arrow), position)
        return [name for end in ends for name in end]

    def _end(self, item: Tree[Token] | Token, depth: int) -> list[str]:
        if isinstance(item, Tree):
            return self.statements(item, depth + 1)
        self.sketch.node(_text(item), span_of(self.source, item))
        return [_text(item)]

    def _position(self, token: Token) -> Position:
        found = numbers(_text(token).replace(";", ","), span_of(self.source, token))
        if len(found) != 2 or not all(map(math.isfinite, found)):
            raise ModelError.at(span_of(self.source, token), "a position is two numbers")
        return found[0], found[1]


def read_dagitty(source: Source) -> Program:
    tree, reader = parse(source, "dagitty"), _Reader(source)
    if str(kind := tree.children[0]).lower() not in ("dag", "digraph"):
        hint = "pick one DAG of those that it stands for, and start the file with `dag`"
        raise ModelError.at(span_of(source, kind), f"this graph is a `{kind}`, and a causal model needs a `dag`", hint)
    reader.statements(tree)
    return reader.sketch.program()


def dagitty_text(program: Program) -> str:
    graph = causal_graph(realize(program))

    def shown(name: str) -> str:
        is_plain = re.fullmatch(r"[A-Za-z0-9_.]+", name) and name not in ("graph", "node", "edge")
        return name if is_plain else quote(name)

    def attributes(words: list[str], *key: str) -> str:
        if position := program.positions.get(key):
            words.append(
                'pos="{},{}"'.format(
                    *(f"{each:.3f}" if round(each, 3) == each else show_number(each) for each in position)
                )
            )
        return f" [{','.join(words)}]" * bool(words)

    marks: dict[str, list[str]] = {name: ["latent"] * (kind != "endogenous") for name, kind in graph.nodes(data="kind")}
    for mark, name in ((mark, name) for mark, names in program.marks.items() for name in names):
        marks[name].append(mark)
    nodes, edges = [], []
    for name in graph:
        orders = itertools.permutations(graph.succ[name]) if len(graph.succ[name]) == 2 else ()
        pair = next((each for each in orders if name.rstrip("_") == confounder_name(*each).rstrip("_")), None)
        if pair and marks[name] == ["latent"] and not graph.pred[name]:
            edges.append(" <-> ".join(map(shown, pair)) + attributes([], name))
        else:
            nodes.append(shown(name) + attributes(marks[name], name))
            edges += [f"{shown(name)} -> {shown(child)}{attributes([], name, child)}" for child in graph.succ[name]]
    return "\n".join(["dag {", *nodes, *edges, "}"]) + "\n"
