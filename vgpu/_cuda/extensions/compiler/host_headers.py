"""Spares the optimizer the headers of torch's and pybind11's that have no device code, which is a third of a build."""

import re

_LINE_MARKER = re.compile(r'^(# \d+ "(.*)".*\n)', re.MULTILINE)
_OFF, _ON = '#pragma GCC push_options\n#pragma GCC optimize("O0")\n', "#pragma GCC pop_options\n"


def unoptimized(source: str, torch_folder: str) -> str:
    """Of preprocessed CUDA. Each pragma comes before a line marker, and so moves no line."""
    first, *rest = _LINE_MARKER.split(source)
    pieces = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
    with_device_code = {file for _, file, text in pieces if "__vgpu_" in text}
    result, was_off = [first], False
    for marker, file, text in pieces:
        is_off = file.startswith(torch_folder) and file not in with_device_code
        result += [(_OFF if is_off else _ON) * (is_off != was_off), marker, text]
        was_off = is_off
    return "".join(result)
