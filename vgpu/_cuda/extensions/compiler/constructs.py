"""Marks where a function's branches and loops begin and end, so that lanes in lockstep can meet again there."""

from vgpu._cuda.extensions.compiler import tokens
from vgpu._cuda.extensions.compiler.tokens import Edits, Token

_OPEN, _CLOSE = "{ ::vgpu::Construct vgpu_construct;", "}"
_LOOPS = ("for", "while")


class _Block:
    """The statements between two braces. An expression is not looked into, and so neither is a lambda."""

    def __init__(self, braced: list[Token], edits: Edits) -> None:
        self._groups, self._edits, self._next = list(tokens.groups(braced[1:-1])), edits, 0

    def _peek(self, ahead: int = 0) -> str:
        position = self._next + ahead
        return self._groups[position][0].text if position < len(self._groups) else ";"

    def _skip_past(self, text: str) -> None:
        while self._peek() not in (text, ";"):
            self._next += 1
        self._next += 1

    def _wrap(self, first: int) -> None:
        self._edits.before(self._groups[first][0], _OPEN)
        self._edits.after(self._groups[min(self._next, len(self._groups)) - 1][-1], _CLOSE)

    def _iteration(self) -> None:
        first = self._next
        self._statement()
        self._wrap(first)

    def _statement(self) -> None:
        first, keyword = self._next, self._peek()
        if keyword == "{":
            _Block(self._groups[first], self._edits).mark()
            self._next += 1
        elif keyword in ("if", "switch"):
            self._skip_past("(")
            self._statement()
            if keyword == "if" and self._peek() == "else":
                self._next += 1
                self._statement()
        elif keyword in _LOOPS:
            self._skip_past("(")
            self._iteration()
        elif keyword == "do":
            self._next += 1
            self._iteration()
            self._skip_past(";")
        elif keyword == "case" or self._peek(1) == ":":
            self._skip_past(":")
            self._statement()
        elif keyword == "[" and self._groups[first][1].text == "[":  # an attribute
            self._next += 1
            self._statement()
        else:
            self._skip_past(";")
        if keyword in ("if", "switch", "do", *_LOOPS):
            self._wrap(first)

    def mark(self) -> None:
        while self._next < len(self._groups):
            self._statement()


def mark(body: list[Token], edits: Edits) -> None:
    """A function with a `goto` is left alone, since that may not jump into a construct."""
    words = {token.text for token in body}
    if "goto" not in words and not words.isdisjoint(("if", "switch", *_LOOPS)):
        edits.after(body[0], _OPEN)  # for lanes that return early
        edits.before(body[-1], _CLOSE)
        _Block(body, edits).mark()
