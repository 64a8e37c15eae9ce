"""Other tools' text, by a grammar or as XML."""

from __future__ import annotations

import functools
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from lark import Lark, Token, Tree, UnexpectedInput

from scmlang.errors import ModelError, ScmError, Source, Span
from scmlang.syntax.tree import grammar_text


@functools.cache
def _lark(grammar: str) -> Lark:
    return Lark(grammar_text(f"{grammar.lower()}.lark"), parser="lalr")


def parse(source: Source, grammar: str) -> Tree[Token]:
    try:
        return _lark(grammar).parse(source.text)
    except UnexpectedInput as error:
        at = max(error.pos_in_stream or 0, 0)
        ended = getattr(error, "token", None) == ""
        message = f"this {grammar} file ends too early" if ended else f"this is not valid {grammar}"
        raise ModelError.at(Span(source, at, at + 1), message) from None


def span_of(source: Source, item: Tree[Token] | Token) -> Span:
    """Of its first token."""
    while isinstance(item, Tree):
        item = item.children[0]
    return Span(source, item.start_pos or 0, (item.start_pos or 0) + len(item.rstrip()))


def parse_xml(content: bytes, name: str) -> Element:
    """A file that declares an entity is refused before any is expanded."""

    def refuse(entity: str, *details: object) -> None:
        raise ScmError(
            f"{name}, line {parser.CurrentLineNumber}: `{entity}` is an XML entity, and those are never expanded"
        )

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    try:
        parser.Parse(content, True)
    except ScmError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise ScmError(f"{name} is not valid XML: {error}") from None
    return builder.close()


def numbers(text: str, span: Span | None = None) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(",", " ").split()))
    except ValueError as error:
        raise ModelError.at(
            span, f"this is not a list of numbers: it has {str(error).partition(': ')[2][:40]}"
        ) from None
