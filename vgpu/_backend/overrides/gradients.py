"""The gradient of a user's kernel for an op that torch builds from others, and which so has no derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from vgpu._backend.overrides.values import tensors_in


def with_gradient(op: OpOverload, result: Any, built_in: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """An operand that autograd could not follow through the kernel gets its gradient from the built-in op."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.is_floating_point() or tensor.is_complex()]
    lost = _unreached([tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad], outputs)
    if not outputs or not lost:
        return result
    if op._schema.is_mutable:
        if any(tensor.requires_grad for tensor in outputs):
            return result
        raise _refusal(op, "changes its operand")

    def operand(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if tensor.requires_grad and not any(tensor is other for other in lost) else tensor

    args, kwargs = tree_map_only(torch.Tensor, operand, (args, kwargs))
    # The norms update their statistics without saying so, and the kernel has done that.
    args = [
        value.clone() if argument.name.startswith("running_") and value is not None else value
        for argument, value in zip(op._schema.arguments, args, strict=False)
    ]
    seeds = _random_state(op, outputs[0].device)
    reference = built_in(*args, **kwargs)
    if seeds != _random_state(op, outputs[0].device):
        raise _refusal(op, "is random")

    def graft(ours: Any, theirs: Any) -> Any:
        return _Graft.apply(ours, theirs) if isinstance(theirs, torch.Tensor) and theirs.requires_grad else ours

    if isinstance(reference, list | tuple):
        return type(reference)(map(graft, result, reference))
    return graft(result, reference)


def _refusal(op: OpOverload, reason: str) -> RuntimeError:
    return RuntimeError(
        f"autograd cannot follow the kernel for {op}, which {reason} and has no derivative of its own: "
        "write it with torch's ops or super_fn"
    )


def _random_state(op: OpOverload, device: torch.device) -> bytes | None:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    return bytes(torch.get_device_module(device).get_rng_state(device).tolist())


def _unreached(operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The operands to which autograd's graph has no way back from the outputs."""

    def place(tensor: torch.Tensor) -> Any:
        return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)

    ends = [place(tensor) for tensor in operands]
    seen, waiting = set(), [place(tensor) for tensor in outputs]
    while waiting:
        if (edge := waiting.pop()) not in seen:
            seen.add(edge)
            if isinstance(edge, tuple) and edge[0] is not None and edge not in ends:
                is_leaf = isinstance(edge[0], torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]
                waiting += [id(edge[0].variable)] if is_leaf else edge[0].next_functions
    return [tensor for tensor, end in zip(operands, ends, strict=True) if end not in seen]


class _Graft(torch.autograd.Function):
    """The first tensor's values, with the gradient of the sum of both."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, graph: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # type: ignore[override]
        return gradient, gradient
