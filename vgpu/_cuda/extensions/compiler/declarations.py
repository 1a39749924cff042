"""Just enough of C++'s declarations to find a function's body, and the names of parameters and variables."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vgpu._cuda.extensions.compiler import tokens
from vgpu._cuda.extensions.compiler.tokens import Token

BOUNDS = "__vgpu_bounds__"
ATTRIBUTES = ("__attribute__", "alignas")

_TAKE_ARGUMENTS = {*ATTRIBUTES, BOUNDS, "decltype", "noexcept", "requires", "__typeof__"}
_QUALIFIERS = {*"const volatile struct class union enum typename static extern register __vgpu_shared__".split()}
_TYPES = {*"void bool char short int long signed unsigned float double auto __int128".split()}


class Function(NamedTuple):
    head: list[Token]  # from after the keyword to before the body
    parameters: list[Token]  # without their parentheses
    body: list[Token]  # with its braces


def function_at(source: str, position: int) -> Function | None:
    """The function or lambda that is being defined there. None for a variable, or a mere declaration."""
    head: list[Token] = []
    parameters, has_initializers = None, False
    for each in tokens.groups(tokens.following(source, position)):
        text, previous = each[0].text, head[-1].text if head else ""
        is_operator = any(token.text == "operator" for token in head[-3:])
        if text == ";" or (text == "=" and not is_operator):
            return None
        if text == "{" and not (has_initializers and previous not in (")", "}", "...")):
            return None if parameters is None else Function(head, parameters, each)
        if text == "(" and previous not in _TAKE_ARGUMENTS and not has_initializers:
            parameters = each[1:-1]
        has_initializers |= text == ":"
        head += each
    return None


def _plain_groups(declaration: Sequence[Token]) -> Iterator[list[Token]]:
    """Without attributes, template arguments and any initializer."""
    previous = ""
    for each in tokens.outside_templates(declaration):
        if each[0].text == "=":
            return
        if each[0].text not in (*ATTRIBUTES, BOUNDS) and previous not in _TAKE_ARGUMENTS:
            yield each
        previous = each[0].text


def words_of_variable(source: str, position: int) -> set[str]:
    """Of the declaration that goes on there, up to its initializer. Empty if it may be a function's."""
    declaration = itertools.takewhile(
        lambda token: token.text not in (";", "=", "{"), tokens.following(source, position)
    )
    words = {each[0].text for each in _plain_groups(list(declaration))}
    return set() if "(" in words or "operator" in words else words


def name_in(declaration: Sequence[Token], *, has_type: bool = True) -> Token | None:
    """The name that it declares, if any. A declarator after a comma has no type of its own."""
    name, needs_type, previous = None, has_type, ""
    for each in _plain_groups(declaration):
        token = each[0]
        if token.text == "(" and each[1].text in ("*", "&"):
            return name_in(each[1:-1], has_type=False)
        if token.text in _TYPES or token.text == "{":
            name, needs_type = None, False
        elif token.is_name and token.text not in _QUALIFIERS:
            name, needs_type = None if needs_type or previous == "::" else token, False
        previous = token.text
    return name


def without_default(parameter: Sequence[Token]) -> list[Token]:
    signs = [each[0] for each in tokens.outside_templates(parameter) if each[0].text == "="]
    return list(parameter[: parameter.index(signs[0])] if signs else parameter)


def name_of(function: Function) -> str:
    """Of a kernel, which is no operator."""
    return [each[0].text for each in _plain_groups(function.head) if each[0].is_name and each[0].text != "noexcept"][-1]
