"""Rewrites preprocessed CUDA C++ as plain C++, line for line. cuda_home/include/vgpu/kernel.h has the other half.

As with nvcc, a kernel becomes a host function that packs its arguments and launches its body. So overloads, templates,
default arguments and pointers to kernels need nothing from here.
"""

import itertools
import re
from collections.abc import Iterator

from vgpu._cuda.extensions.compiler import constructs, declarations, shared_variables, tokens
from vgpu._cuda.extensions.compiler.declarations import BOUNDS, Function
from vgpu._cuda.extensions.compiler.tokens import Edits, Token

_KERNEL, _DEVICE = "__vgpu_global__", "__vgpu_device__"
_SIGNS = re.compile(
    rf'^\# \d+ ".*"(?P<flags>.*)|^\#.*|{tokens.STRING}|\d\'\w'
    r"|(?P<sign>__vgpu_(?:global|device|host|shared|bounds)__|(?<![(,:])(?<![(,] )__noinline__|<<\s*<)",
    re.MULTILINE,
)
_REPLACED = {"printf", "__assert_fail", "memcpy", "memset", "malloc"}
_ASSEMBLY = {"asm", "__asm", "__asm__"}


def _start_of_callee(earlier: Iterator[Token]) -> Token:
    """`earlier` runs backward from a launch's `<<<`."""
    groups, depth, first = tokens.groups(earlier), 0, None
    wants_name = True
    for each in groups:
        token = each[-1]
        if depth or (wants_name and token.text == ">"):
            depth += (token.text == ">") - (token.text == "<")
        elif token.text in ("::", ".", "->", "template"):
            wants_name = True
        elif wants_name and token.text == "[":
            pass
        elif wants_name and token.text not in ("else", "return", "do") and (token.is_name or first is None):
            wants_name = False
        else:
            break
        first = token
    assert first is not None
    return first


class _Translation:
    def __init__(self, source: str, is_checked: bool, is_relocatable: bool) -> None:
        self._is_relocatable = is_relocatable
        self._source, self._is_checked, self.edits = source, is_checked, Edits(source)
        self._outer_shared: dict[str, shared_variables.Variable] = {}  # those declared outside any function
        self._bounds = ""
        self._body_end = self._kernel_end = 0  # of the last function of each kind

    def run(self) -> None:
        is_users = True
        for match in _SIGNS.finditer(self._source):
            if match["flags"] is not None:
                is_users = "3" not in match["flags"]  # which marks a system header
            if not match["sign"]:
                continue
            sign = Token(match["sign"], *match.span())
            if sign.text in (_KERNEL, _DEVICE):
                self._function(sign, is_users)
            elif sign.text in ("__vgpu_host__", "__noinline__"):  # the second is no macro: attributes have that name
                self.edits.remove([sign])
            elif sign.text == BOUNDS:
                self._launch_bounds(sign)
            elif sign.text != shared_variables.KEYWORD:
                self._launch(sign)
            elif not self.edits.has_changed(sign):
                declared = shared_variables.declare(sign, self.edits, is_local=False)
                self._outer_shared.update((variable.name, variable) for variable in declared)

    def _launch_bounds(self, sign: Token) -> None:
        if not self.edits.has_changed(sign):
            arguments = next(tokens.groups(tokens.following(self._source, sign.end)))
            self.edits.remove([sign, *arguments])
            self._bounds = tokens.on_one_line(self._source, arguments[1:-1])

    def _launch(self, sign: Token) -> None:
        """`k<<<c>>>(a)` becomes `(configure(c), k(a))`."""
        earlier = tokens.preceding(self._source, sign.start)
        if earlier[0].text == "operator":
            return
        configuration: list[Token] = []
        for each in tokens.groups(tokens.following(self._source, sign.end)):
            if each[0].text == ";":
                return  # the compiler will say what is wrong
            if each[0].text == "(" and [token.text for token in configuration[-3:]] == [">"] * 3:
                break
            configuration += each
        name = "configure_in_kernel" if sign.start < self._kernel_end else "configure"
        call = f"(::vgpu::{name}({tokens.on_one_line(self._source, configuration[:-3])}),"
        self.edits.replace(first := _start_of_callee(iter(earlier)), f"{call} {first.text}")
        self.edits.remove([*tokens.following(self._source, sign.start, sign.end), *configuration])
        self.edits.replace(each[-1], "))")

    def _function(self, sign: Token, is_users: bool) -> None:
        self.edits.remove([sign])
        function = declarations.function_at(self._source, sign.end)
        if sign.text == _DEVICE and is_users and not self._is_relocatable and sign.start >= self._body_end:
            self._keep_to_this_file(sign, function)
        if function is None or sign.start < self._body_end:
            if sign.text == _KERNEL:
                self._bounds = ""
            return
        self._body_end = function.body[-1].end
        if sign.text == _KERNEL:
            self._kernel_end = self._body_end
            self._kernel(function)
        self._device_code(function)
        if self._is_checked and is_users and not self._is_constexpr(sign, function):
            constructs.mark(function.body, self.edits)
            for keyword, end in itertools.pairwise(function.body):
                if (keyword.text, end.text) == ("return", ";"):
                    self.edits.replace(keyword, "{ ::vgpu::leave_early(); return")
                    self.edits.replace(end, "; }")

    def _words_before(self, sign: Token) -> list[str]:
        """In its declaration, the nearest first."""
        earlier = (token.text for token in tokens.preceding(self._source, sign.start))
        return list(itertools.takewhile(lambda word: word not in (";", "{", "}"), earlier))

    def _is_constexpr(self, sign: Token, function: Function) -> bool:
        words = {*self._words_before(sign), *(token.text for token in function.head)}
        return not words.isdisjoint(("constexpr", "consteval"))

    def _keep_to_this_file(self, sign: Token, function: Function | None) -> None:
        """Unless device code is relocatable, two files may each define a device function or variable of one name."""
        before = self._words_before(sign)
        if before[:1] in (["]"], ["*"], ["&"]) or _DEVICE in before:  # a lambda's, or where no specifier can stand
            return
        if function is not None:
            words = {*before, *(token.text for token in function.head)}
            self.edits.replace(sign, "inline" * words.isdisjoint(("inline", "__inline", "__inline__", "__vgpu_host__")))
        elif words := declarations.words_of_variable(self._source, sign.end):
            self.edits.replace(
                sign, "static" * {*before, *words}.isdisjoint(("static", "extern", "template", "__vgpu_shared__"))
            )

    def _kernel(self, function: Function) -> None:
        for token in function.head:
            if token.text == BOUNDS:
                self._launch_bounds(token)
        parameters, names, arguments = [], [], ""
        for position, whole in enumerate(tokens.split_at_commas(function.parameters)):
            parameter = declarations.without_default(whole)
            text = tokens.on_one_line(self._source, parameter)
            if text == "void":
                continue
            if name := declarations.name_in(parameter):
                names.append(name.text)
            else:
                names.append(f"parameter_{position + 1}")
                self.edits.after(parameter[-1], names[-1])
            parameters.append(text)
            is_pack = any(each[0].text == "..." for each in tokens.outside_templates(parameter))
            arguments += f", {names[-1]}{'...' * is_pack}"
        facts = f'"{declarations.name_of(function)}", "{" ".join(names)}", ::vgpu::launch_bounds({self._bounds})'
        self._bounds = ""
        start = f"::vgpu::Entry<vgpu_body>::start({facts}{arguments});"
        self.edits.before(function.body[0], f"{{ struct vgpu_body {{ static void run({', '.join(parameters)}) {{")
        self.edits.after(function.body[-1], f"{'::vgpu::reach_end();' * self._is_checked} }} }}; {start} }}")

    def _device_code(self, function: Function) -> None:
        body, edits = function.body, self.edits
        declared_at: dict[str, int] = {}
        for position, (previous, token) in enumerate(itertools.pairwise(body), 1):
            if token.text in _REPLACED and previous.text not in (".", "->") and body[position + 1].text == "(":
                edits.replace(token, f"vgpu_{token.text}")
            elif token.text in _ASSEMBLY:
                self._assembly(body[position:])
            elif token.text == shared_variables.KEYWORD:
                declared_at.update(
                    (each.name, token.start) for each in shared_variables.declare(token, edits, is_local=True)
                )
        if outer := self._outer_shared.keys() & {token.text for token in body}:
            outer -= {token.text for token in function.parameters} | declared_at.keys()
            edits.after(body[0], " ".join(self._outer_shared[name].binding for name in sorted(outer)) + " {")
            edits.before(body[-1], "}")
            declared_at.update(dict.fromkeys(sorted(outer), 0))
        if declared_at:
            shared_variables.capture_in_lambdas(body, declared_at, edits)

    def _assembly(self, rest: list[Token]) -> None:
        """One with no instruction only holds back the compiler, and stays."""
        opening = next(position for position, token in enumerate(rest) if token.text == "(")
        operands = next(tokens.groups(rest[opening:]))
        template = itertools.takewhile(lambda token: token.text.endswith('"'), operands[1:])
        if instructions := "".join(token.text.strip('"') for token in template).strip(" ;"):
            self.edits.remove(rest[:opening] + operands)
            self.edits.replace(rest[0], "::vgpu::trap()" if instructions == "trap" else "::vgpu::inline_ptx()")


def translate(source: str, *, is_checked: bool, is_relocatable: bool) -> str:
    translation = _Translation(source, is_checked, is_relocatable)
    translation.run()
    return translation.edits.apply()
