"""The post-lexer: it decides which line ends matter."""

from __future__ import annotations

from collections.abc import Iterator

from lark import Token

from scmlang.ir.program import MARKS

OPENERS = {"LPAR": ")", "LSQB": "]", "LBRACE": "}"}
CLOSERS = frozenset(("RPAR", "RSQB", "RBRACE"))
QUERY_FUNCTIONS = ("P", "E", "Var")

_ENDS_AN_ITEM = frozenset(("NAME", "NUMBER", "STRING", "QMARK", "UNDERSCORE", *CLOSERS))
_GOES_ON_BEFORE = frozenset(("THEN", "ELSE", "RBRACE"))


class Lines:
    """Hands out the tokens of one statement at a time."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.position = 0
        self.open: list[int] = []
        """The positions of the brackets that are open."""

    def at_end(self) -> bool:
        self.position = self.after_line_ends(self.position)
        return self.position == len(self.tokens)

    def after_line_ends(self, position: int) -> int:
        while position < len(self.tokens) and self.tokens[position].type == "_NL":
            position += 1
        return position

    def statement(self, *, whole_text: bool = False) -> Iterator[Token]:
        """While a token is out, `position` is its position."""
        tokens = self.tokens
        self.open = []
        if not whole_text and self.is_mark(self.position):
            yield Token.new_borrow_pos("MARK", tokens[self.position].value, tokens[self.position])
            self.position += 1
        while self.position < len(tokens):
            token = tokens[self.position]
            kind = token.type
            if kind == "_NL":
                following = self.after_line_ends(self.position)
                if following < len(tokens) and self._separates(following):
                    if not (self.open or whole_text):
                        return
                    yield token
                self.position = following
                continue
            if kind == "EQUAL" or kind == "NUMBER":
                yield token
            elif self._names_an_argument():
                yield Token.new_borrow_pos("KEYWORD", token.value, token)
            else:
                yield token
                if kind in OPENERS:
                    self.open.append(self.position)
                elif kind in CLOSERS:
                    self.open.pop()
            self.position += 1

    def is_mark(self, position: int) -> bool:
        first, *rest = self.tokens[position : position + 2]
        return first.value in (*MARKS, "position") and bool(rest) and rest[0].type == "NAME"

    def _separates(self, following: int) -> bool:
        tokens = self.tokens
        if self.open and tokens[self.open[-1]].type != "LBRACE":
            return False
        return tokens[self.position - 1].type in _ENDS_AN_ITEM and tokens[following].type not in _GOES_ON_BEFORE

    def _names_an_argument(self) -> bool:
        """In `Gamma(2, rate=1)` the `=` names an argument; in `P(x = 1)` it compares."""
        tokens, position = self.tokens, self.position
        if not self.open or position + 1 == len(tokens) or tokens[position + 1].type != "EQUAL":
            return False
        bracket = self.open[-1]
        callee = tokens[bracket - 1]
        if tokens[bracket].type != "LPAR" or callee.type != "NAME" or callee.value in QUERY_FUNCTIONS:
            return False
        before = position - 1
        while tokens[before].type == "_NL":
            before -= 1
        return tokens[before].type in ("LPAR", "COMMA") and tokens[position].value.isidentifier()
