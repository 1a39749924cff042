"""What a card refuses. The bridge shows `check` only the calls that may break a rule."""

from typing import Any

import torch

from vgpu._backend.routes import schema_of
from vgpu._cuda.rules import arguments, availability, determinism, dtypes, placement, syncs
from vgpu._cuda.rules.table import RULES, Call

__all__ = ["RULES", "arguments", "check", "determinism", "dtypes", "syncs"]


def check(name: str, overload: str, values: list[Any]) -> None:
    op = name.removeprefix("aten::") + (f".{overload}" if overload else "")
    with torch._C.DisableTorchFunction():
        call = Call(op, schema_of(op), values)
        availability.check(call)
        placement.check(call)
        for rule in RULES.get(call.name, ()):
            rule.check(call)
