"""Gives the host its own side of `#ifdef __CUDA_ARCH__` in the program's functions.

nvcc preprocesses a file twice. Here the device's pass is the one that is compiled, with the functions' bodies that the
host runs taken from the other. What is outside functions stays the device's.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vgpu._cuda.extensions.compiler import tokens
from vgpu._cuda.extensions.compiler.tokens import Edits, Token

_USERS_TEXT = re.compile(r'^# (\d+) "([^<\n].*)"(?: [12])?\n((?:(?!# \d).*\n)*)', re.MULTILINE)
_SCOPES = {"namespace", "struct", "class", "union"}


class _Function(NamedTuple):
    words: set[str]  # before its body
    body: list[Token]


def is_needed(preprocessed: str) -> bool:
    files = {Path(match[2]) for match in _USERS_TEXT.finditer(preprocessed)}
    return any(b"__CUDA_ARCH__" in file.read_bytes() for file in files if file.is_file())


def _functions_in(scope: list[Token]) -> Iterator[_Function]:
    head: list[str] = []
    for each in tokens.groups(scope):
        if each[0].text == "{":
            is_scope = "(" not in head or (not _SCOPES.isdisjoint(head) and head[-1] not in ("(", "const", "noexcept"))
            yield from _functions_in(each[1:-1]) if is_scope else [_Function(set(head), each)]
        head = [] if each[0].text in ("{", ";") else [*head, each[0].text]


def _functions(source: str) -> dict[tuple[str, int], _Function]:
    """By the file and the line at which the body begins."""
    own, places = [], {}
    for match in _USERS_TEXT.finditer(source):
        line, counted = int(match[1]), match.start(3)
        for token in tokens.following(source, *match.span(3)):
            own.append(token)
            line, counted = line + source.count("\n", counted, token.start), token.start
            places[token] = match[2], line
    found = list(_functions_in(own))
    first_tokens = [places[function.body[0]] for function in found]
    # A macro can define several on one line, and those cannot be told apart.
    return {place: each for place, each in zip(first_tokens, found, strict=True) if first_tokens.count(place) == 1}


def merged(for_device: str, for_host: str) -> str:
    edits, hosts = Edits(for_device), _functions(for_host)
    for place, function in _functions(for_device).items():
        texts = [token.text for token in function.body]
        if place not in hosts or texts == [token.text for token in hosts[place].body]:
            continue
        other = tokens.on_one_line(for_host, hosts[place].body)
        if {"__vgpu_device__", "__vgpu_global__"}.isdisjoint({*function.words, *texts}):
            edits.remove(function.body)
            edits.replace(function.body[0], other)
        elif "__vgpu_host__" in function.words and "constexpr" not in function.words:
            edits.before(function.body[0], f"{{ if (!::vgpu::is_in_kernel()) {other} else")
            edits.after(function.body[-1], "}")
    return edits.apply()
