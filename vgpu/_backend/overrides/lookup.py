"""Finds the ops that a user means."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket


def find_ops(target: Any, *, factory: bool) -> list[OpOverload]:
    if isinstance(target, list | tuple | set) and target:
        return list(dict.fromkeys(op for item in target for op in find_ops(item, factory=factory)))
    name = str(getattr(target, "__name__", target))
    found = getattr(target, "_opoverload", target)  # of a torch.library.custom_op
    if isinstance(target, str):
        found = _by_name(target)
    elif factory and callable(target) and getattr(torch, name, None) is target:
        found = getattr(torch.ops.aten, name, None)
    if isinstance(found, OpOverloadPacket):
        ops = [op for op in (getattr(found, overload) for overload in found.overloads()) if _is_dispatched(op)]
        ops = [op for op in ops if not any(argument.is_out for argument in op._schema.arguments)] or ops
    elif isinstance(found, OpOverload):
        ops = [found] if _is_dispatched(found) else []
    elif factory and found is None:
        ops = []
    else:
        example = "a factory such as torch.ones" if factory else "an op such as torch.ops.aten.add.Tensor"
        raise TypeError(f"expected {example}, not {target!r}")
    if not ops:
        raise ValueError(
            f"{name} has no kernel of its own that could be replaced. Name the ops that it calls instead: "
            "torch.tensor and torch.as_tensor fill a CPU tensor, and move it with torch.ops.aten._to_copy."
        )
    if factory and not (ops := [op for op in ops if any(a.name == "device" for a in op._schema.arguments)]):
        raise ValueError(f"{name} is not a factory, since it takes no device: use vgpu.implements")
    return ops


def _by_name(text: str) -> Any:
    found: Any = torch.ops
    try:
        for part in text.replace("::", ".").split("."):
            found = getattr(found, part)
    except AttributeError:
        raise ValueError(f"there is no op {text!r}: define it first, and name it like 'aten::add.Tensor'") from None
    return found


def _is_dispatched(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))
