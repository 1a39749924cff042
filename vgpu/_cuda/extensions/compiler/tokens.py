"""The tokens of preprocessed C++, read only around the places that are of interest, and edits to its text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# These patterns also serve to skip what may hide a keyword.
STRING = r"""(?:u8|[uUL])?(?:R"(?P<fence>[^(\s]*)\((?s:.*?)\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')"""
_TOKEN = re.compile(
    rf"(?P<directive>^\#.*)|{STRING}|\.?\d(?:[eEpP][+-]|'\w|[\w.])*|[\w$]+|::|->|\.\.\.|[<>=!]=|\S", re.MULTILINE
)
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_LOOK_BACK = 4000  # characters


class Token(NamedTuple):
    text: str
    start: int
    end: int

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()


def following(source: str, position: int, end: int | None = None) -> Iterator[Token]:
    """`<` and `>` are never joined to their like, since they may be brackets."""
    matches = _TOKEN.finditer(source, position, len(source) if end is None else end)
    return (Token(match[0], *match.span()) for match in matches if not match["directive"])


def preceding(source: str, position: int) -> list[Token]:
    """The nearest first, from a line's start some way back."""
    return list(following(source, source.rfind("\n", 0, max(position - _LOOK_BACK, 0)) + 1, position))[::-1]


def group(first: Token, rest: Iterator[Token]) -> list[Token]:
    """The token alone, or if it is a bracket, all up to its partner. It works backward too."""
    tokens, depth = [], 0
    for token in itertools.chain([first], rest):
        tokens.append(token)
        depth += (token.text in _OPENERS) - (token.text in _CLOSERS)
        if not depth:
            break
    return tokens


def groups(tokens: Iterable[Token]) -> Iterator[list[Token]]:
    rest = iter(tokens)
    return (group(first, rest) for first in rest)


def outside_templates(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """The groups of a declaration, without its template arguments."""
    depth = 0
    for each in groups(tokens):
        depth += each[0].text == "<"
        if not depth:
            yield each
        depth -= each[0].text == ">" and depth > 0


def split_at_commas(tokens: Sequence[Token]) -> list[list[Token]]:
    commas = {each[0] for each in outside_templates(tokens) if each[0].text == ","}
    return [list(part) for is_comma, part in itertools.groupby(tokens, commas.__contains__) if not is_comma]


def on_one_line(source: str, tokens: Sequence[Token]) -> str:
    """Tokens that touched still do, so that `<<` stays an operator."""
    pairs = zip([*tokens[:1], *tokens], tokens, strict=False)
    return "".join(" " * (before.end < token.start) + token.text for before, token in pairs)


class Edits:
    """Changes that keep each token on its line."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._insertions: list[tuple[int, int, int, str]] = []
        self._replacements: dict[Token, str] = {}

    def before(self, token: Token, text: str) -> None:
        """What is added later is farther from the token, here and in `after`, as a statement's outer parts are."""
        self._insertions.append((token.start, 1, -len(self._insertions), text))

    def after(self, token: Token, text: str) -> None:
        self._insertions.append((token.end, 0, len(self._insertions), text))

    def replace(self, token: Token, text: str) -> None:
        self._replacements[token] = text

    def remove(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self.replace(token, "")

    def has_changed(self, token: Token) -> bool:
        return token in self._replacements

    def apply(self) -> str:
        replacements = [(token.start, 2, token.end, text) for token, text in self._replacements.items()]
        pieces, done = [], 0
        for position, kind, end, text in sorted(self._insertions + replacements):
            pieces += [self.source[done:position], f" {text} "]
            done = end if kind == 2 else position
        return "".join(pieces) + self.source[done:]
