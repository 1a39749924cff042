"""Remembers enough of a graph's inputs to say which one was freed, without keeping any alive.

Noting the line of every allocation would slow all programs. So an input is known by the variable that holds it as
the capture begins, and by the line that last assigned to that variable.
"""

from __future__ import annotations

import dis
import inspect
import linecache
import os
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, sys.modules["vgpu"]))
_MOST_FRAMES, _MOST_ITEMS, _DEEPEST = 6, 256, 2  # of the search for variables


class Place(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.line).strip()
        return f"{self.filename}:{self.line}" + (f": {source}" if source else "")


class _Variable(NamedTuple):
    name: str
    path: str  # from it to the tensor, such as `['h']`
    code: CodeType
    line: int  # that the code had reached


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith((*_LIBRARIES, "<frozen", "<eval_with_key>")):
            yield frame
        frame = frame.f_back


def _here() -> Place | None:
    return next((Place(frame.f_code.co_filename, frame.f_lineno) for frame in _users_frames()), None)


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function's frame keeps the copy that it gives, which would keep those tensors alive."""
    kept, code = frame.f_locals, frame.f_code
    variables = dict(kept)
    if type(kept) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(kept) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return {name: value for name, value in variables.items() if name not in code.co_freevars}


def _members_of(value: Any) -> list[tuple[str, Any]]:
    """Each with how it is reached. This goes by `type`, and runs none of the program's code."""
    kind = type(value)
    if kind in (dict, list, tuple):
        items = list(value.items() if kind is dict else enumerate(value)) if len(value) <= _MOST_ITEMS else []
        return [(f"[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    if issubclass(kind, type | ModuleType | torch.Tensor):
        return []
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return []
    if issubclass(kind, torch.nn.Module):
        for group in ("_parameters", "_buffers", "_modules"):
            attributes.update(attributes.pop(group, {}))
    return [(f".{name}", member) for name, member in attributes.items()]


def _tensors_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        yield "", value
    elif id(value) not in seen:
        is_module = issubclass(type(value), torch.nn.Module)
        if is_module:
            seen.add(id(value))
        for step, member in _members_of(value) if depth < _DEEPEST or is_module else ():
            is_inside = is_module and issubclass(type(member), torch.nn.Module)
            yield from ((step + path, tensor) for path, tensor in _tensors_in(member, seen, depth + (not is_inside)))


def _find_variables() -> dict[int, _Variable]:
    """By the address of a storage's bytes. A variable of an outer frame wins, since inner ones are often parameters."""
    found: dict[int, _Variable] = {}
    for _, frame in zip(range(_MOST_FRAMES), _users_frames(), strict=False):
        seen: set[int] = set()
        for name, value in _variables_of(frame).items():
            for path, tensor in _tensors_in(value, seen):
                if tensor.is_cuda and (address := _address_of(tensor)):
                    known = found.get(address)
                    if known is None or (known.code is not frame.f_code and not path) or (known.path and not path):
                        found[address] = _Variable(name, path, frame.f_code, frame.f_lineno)
    return found


def _address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
    except RuntimeError:  # it is sparse, or an overwritten output of a compiled function
        return 0


def _assignment_of(variable: _Variable) -> Place | None:
    starts, line, last = dict(dis.findlinestarts(variable.code)), None, None
    for instruction in dis.get_instructions(variable.code):
        line = starts.get(instruction.offset) or line
        stored = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        stored = stored[:1] if instruction.opname == "STORE_FAST_LOAD_FAST" else stored
        is_store = instruction.opname.startswith("STORE_") and instruction.opname != "STORE_ATTR"
        if is_store and variable.name in stored and line is not None and line < variable.line:
            last = line
    return None if last is None else Place(variable.code.co_filename, last)


class _Input:
    def __init__(self, storage: torch.UntypedStorage, view: torch.Tensor, variable: _Variable | None) -> None:
        self.kind = f"{str(view.dtype).removeprefix('torch.')} {list(view.shape)} on {view.device}"
        self.variable, self.used = variable, _here()
        freed: list[Place | None] = []  # so that the callback has no reference to this object
        self.freed, self._watch = freed, weakref.ref(storage, lambda _: freed.append(_here()))


class Inputs:
    """Of one graph. Make it as the capture begins."""

    def __init__(self) -> None:
        with torch._C.DisableTorchFunction():
            self._variables = _find_variables()
        self._inputs: dict[int, _Input] = {}

    def add(self, number: int, storage: torch.UntypedStorage, view: torch.Tensor) -> None:
        self._inputs[number] = _Input(storage, view, self._variables.get(storage.data_ptr()))

    def freed_error(self, number: int) -> RuntimeError:
        lost = self._inputs[number]
        name = f"`{lost.variable.name}{lost.variable.path}`, " if lost.variable else ""
        places = {
            "assigned at": lost.variable and _assignment_of(lost.variable),
            "captured at": lost.used,
            "freed at": lost.freed[0] if lost.freed else None,
        }
        return RuntimeError(
            f"An input of this CUDA graph has been freed{'' if lost.freed else ', or resized'}: {name}{lost.kind}.\n"
            + "".join(f"  {what} {place}\n" for what, place in places.items() if place)
            + "A replay uses the addresses that were captured, so a card would silently use whatever is there now. "
            "Keep the tensor for as long as the graph, and give it new values with copy_()."
        )
