"""Turns each `__shared__` variable into a reference to the running block's shared memory."""

import itertools
from typing import NamedTuple

from vgpu._cuda.extensions.compiler import declarations, tokens
from vgpu._cuda.extensions.compiler.tokens import Edits, Token

KEYWORD = "__vgpu_shared__"

_BEFORE_A_LAMBDA = ("=", "(", ",", "{", ";", "return")


class Variable(NamedTuple):
    name: str
    is_dynamic: bool

    @property
    def binding(self) -> str:
        address = "dynamic_shared()" if self.is_dynamic else f"static_shared(vgpu_variable_{self.name})"
        return f"auto& {self.name} = *(vgpu_type_{self.name}*)::vgpu::{address};"


def declare(keyword: Token, edits: Edits, *, is_local: bool) -> list[Variable]:
    """Makes the declaration a typedef, which spares parsing the type. Only a local one is bound there and then."""
    earlier = tokens.preceding(edits.source, keyword.start)
    statement = list(itertools.takewhile(lambda token: token.text not in (";", "{", "}", ":"), earlier))[::-1]
    for each in tokens.groups(tokens.following(edits.source, keyword.start)):
        statement += each
        if each[0].text == ";":
            break
    outermost = list(tokens.groups(statement))
    for each, following in itertools.pairwise(outermost):
        if each[0].text in declarations.ATTRIBUTES:  # every variable is aligned to 1,024 bytes
            edits.remove(each + following)
        elif each[0].text in ("extern", "static", "__vgpu_device__"):
            edits.remove(each)
    edits.replace(keyword, "typedef")

    is_dynamic, variables, added = any(each[0].text == "extern" for each in outermost), [], ";"
    for position, declarator in enumerate(tokens.split_at_commas(statement[:-1])):
        if name := declarations.name_in(declarator, has_type=position == 0):
            edits.replace(name, f"vgpu_type_{name.text}")
            variables.append(Variable(name.text, is_dynamic))
            if not is_dynamic:
                description = f'{{"{name.text}", sizeof(vgpu_type_{name.text})}}'
                added += f"static const ::vgpu::SharedVariable vgpu_variable_{name.text}{description};"
            added += variables[-1].binding * is_local
    edits.replace(statement[-1], added)
    return variables


def capture_in_lambdas(body: list[Token], declared_at: dict[str, int], edits: Edits) -> None:
    """A lambda can use a `__shared__` variable with no capture, and `[=]` must not copy it."""
    for position, (previous, token) in enumerate(itertools.pairwise(body), 1):
        if token.text != "[" or previous.text not in _BEFORE_A_LAMBDA or body[position + 1].text == "[":
            continue
        captures, *rest = itertools.islice(tokens.groups(body[position:]), 12)
        used = {each.text for each in next((each for each in rest if each[0].text == "{"), [])}
        names = [name for name, start in declared_at.items() if name in used and start < token.start]
        if names and not (captures[1].text == "&" and captures[2].text in ("]", ",")):
            edits.before(captures[-1], "," * (len(captures) > 2) + ", ".join(f"&{name}" for name in names))
