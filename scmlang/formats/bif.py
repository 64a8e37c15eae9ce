"""BIF to IR."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence

from lark import Lark, Token, Tree, UnexpectedInput

from scmlang import limits
from scmlang.errors import ModelError, Source, Span, did_you_mean
from scmlang.ir import build, signatures
from scmlang.ir.nodes import Const, Dist, Draw, Expr, Noise, Pattern, Undefined
from scmlang.ir.program import Program, Variable, ancestry
from scmlang.ir.types import REAL, Type, labelled
from scmlang.syntax.tree import grammar_text

_BY_SPACE = re.compile(r'"([^"]*)"|([^\s,|"]+)')
_BY_COMMA = re.compile(r'"([^"]*)"|([^\s,"][^,"]*)')


@functools.cache
def _lark() -> Lark:
    return Lark(grammar_text("bif.lark"), parser="lalr")


def read_bif(source: Source) -> Program:
    try:
        tree = _lark().parse(source.text)
    except UnexpectedInput as error:
        at = max(error.pos_in_stream or 0, 0)
        ended = getattr(error, "token", None) == ""
        message = "this BIF file ends too early" if ended else "this is not valid BIF"
        raise ModelError.at(Span(source, at, at + 1), message) from None
    return _Network(source, tree).program()


def _words(tree: Tree[Token], count: int) -> list[str]:
    """A list of names or labels. Spaces separate them, unless that gives the wrong count."""
    text = " ".join(map(str, tree.children))
    words = [quoted or bare for quoted, bare in _BY_SPACE.findall(text)]
    if count and len(words) != count:
        with_spaces = [quoted or " ".join(bare.split()) for quoted, bare in _BY_COMMA.findall(text)]
        return with_spaces if len(with_spaces) == count else words
    return words


class _Network:
    def __init__(self, source: Source, tree: Tree[Token]) -> None:
        self.source = source
        self.blocks = [block for block in tree.children if isinstance(block, Tree)]
        self.declared: dict[str, Variable] = {}
        self.codes: dict[str, dict[str, float]] = {}

    def span(self, item: Tree[Token] | Token) -> Span:
        while isinstance(item, Tree):
            item = item.children[0]
        return Span(self.source, item.start_pos or 0, (item.start_pos or 0) + len(item.rstrip()))

    def error(self, item: Tree[Token] | Token, message: str, hint: str | None = None) -> ModelError:
        return ModelError.at(self.span(item), message, hint)

    def program(self) -> Program:
        for block in self.blocks:
            if block.data == "variable":
                self.declare(*block.children)  # type: ignore[arg-type]
        if not self.declared:
            raise ModelError.at(None, f"{self.source.name} declares no variables")
        variables = dict(self.declared)
        for block in self.blocks:
            if block.data == "probability":
                variable = self.mechanism(*block.children)  # type: ignore[arg-type]
                if variables[variable.name].body:
                    raise self.error(block, f"`{variable.name}` has two `probability` blocks")
                variables[variable.name] = variable
        ancestry(variables, variables, listed=True)
        return Program(variables)

    def declare(self, head: Tree[Token], count: Token, listed: Tree[Token]) -> None:
        name, labels = " ".join(_words(head, 1)), _words(listed, int(count))
        if not name or name in self.declared:
            raise self.error(head, f"`{name}` is declared twice" if name else "a name cannot be empty")
        if len(self.declared) >= limits.DECLARATIONS:
            raise self.error(head, f"a model may have at most {limits.DECLARATIONS:,} variables")
        if len(labels) != int(count) or len(set(labels) - {""}) != len(labels) or not labels:
            raise self.error(listed, f"`{name}` needs {count} different labels, but lists {len(set(labels) - {''})}")
        self.declared[name] = Variable(name, "endogenous", labelled(labels), None, True, True, span=self.span(head))
        self.codes[name] = {label: float(code) for code, label in enumerate(labels)}

    def family(self, head: Tree[Token]) -> list[Variable]:
        names = _words(head, 0)
        if not all(name in self.declared for name in names):
            parts = re.split(r"[|,]", " ".join(map(str, head.children)))
            spaced = [" ".join(part.split()).strip('"') for part in parts]
            names = spaced if all(name in self.declared for name in spaced) else names
        for name in names or [""]:
            if name not in self.declared:
                raise self.error(head, f"unknown variable `{name}`", did_you_mean(name, self.declared))
        if len(set(names)) < len(names) or len(names) > limits.MATCH_SUBJECTS:
            raise self.error(head, f"list each variable once, and at most {limits.MATCH_SUBJECTS} of them")
        return [self.declared[name] for name in names]

    def mechanism(self, head: Tree[Token], *entries: Tree[Token]) -> Variable:
        child, *parents = self.family(head)
        rank = Noise(REAL, (), child.name, "", True)
        cases = math.prod(parent.type.levels for parent in parents)
        rows: dict[Pattern, Expr] = {}
        otherwise: Expr = Undefined(child.type, (), span=self.span(head))
        for entry in entries:
            numbers = self.numbers(entry, child.type.levels * (cases if entry.data == "table" else 1))
            span = self.span(entry.children[-1])
            if entry.data == "default":
                otherwise = self.draw(numbers, child.type, rank, span)
            elif entry.data == "table":
                # The child's state varies slowest, and the last parent's fastest.
                for at, case in enumerate(itertools.product(*(self.codes[each.name].values() for each in parents))):
                    rows[case] = self.draw(numbers[at::cases], child.type, rank, span)
            else:
                row = self.draw(numbers, child.type, rank, span)
                if rows.setdefault(self.case(entry, parents), row) != row:
                    raise self.error(entry, f"`{child.name}` already has another row for this case")
        if len(rows) < cases:
            rows[(None,) * len(parents)] = otherwise
        branches = list(rows.values())
        body = build.match([each.ref for each in parents], list(rows), branches) if parents else branches[0]
        listed = tuple(parent.name for parent in parents) or None
        return Variable(child.name, "endogenous", child.type, body, True, True, listed, span=child.span)

    def case(self, entry: Tree[Token], parents: Sequence[Variable]) -> Pattern:
        labels = _words(entry.children[0], len(parents))  # type: ignore[arg-type]
        if len(labels) != len(parents):
            raise self.error(entry, f"this row names {len(labels)} states, but there are {len(parents)} parents")
        for label, parent in zip(labels, parents, strict=True):
            if label not in self.codes[parent.name]:
                hint = did_you_mean(label, parent.type.labels)
                raise self.error(entry, f"`{label}` is not a state of `{parent.name}`", hint)
        return tuple(self.codes[parent.name][label] for label, parent in zip(labels, parents, strict=True))

    def numbers(self, entry: Tree[Token], count: int) -> tuple[float, ...]:
        text = " ".join(child for child in entry.children if isinstance(child, Token))
        try:
            numbers = tuple(map(float, text.replace(",", " ").split()))
        except ValueError:
            raise self.error(entry.children[-1], "this is not a list of numbers") from None
        if len(numbers) != count:
            raise self.error(entry.children[-1], f"expected {count} probabilities, but there are {len(numbers)}")
        return numbers

    def draw(self, row: tuple[float, ...], type_: Type, rank: Noise, span: Span) -> Expr:
        if not any(row):
            return Undefined(type_, (), span=span)
        for extreme in (min(row), max(row)):
            if not 0 <= extreme <= 1:
                raise ModelError.at(span, signatures.out_of_range("Categorical", "p", extreme))
        if abs(sum(row) - 1) > signatures.ROUNDING:
            raise ModelError.at(span, signatures.bad_total("Categorical", sum(row)))
        chances = Const(REAL.shaped((len(row),)), (), row)
        return Draw(type_, (Dist(type_, (chances,), "Categorical", ("p",)), rank))
