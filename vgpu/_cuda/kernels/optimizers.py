"""The fused optimizers, with CUDA's checks and its bfloat16 state. The bridge passes one parameter at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import kernel
from vgpu._cuda.ops.dtypes import name_of

_Lists = tuple[list[Tensor], ...]


def _are_alike(tensors: tuple[Tensor, ...]) -> bool:
    first = tensors[0]
    if any(tensor.shape != first.shape for tensor in tensors):
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    order = sorted(range(first.dim()), key=first.stride().__getitem__, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in tensors)


def _check(lists: _Lists, names: str, any_dtype: bool = False) -> None:
    """The CPU's kernels do not, and would pair the wrong elements of tensors whose strides differ."""
    for entry in zip(*filter(None, lists), strict=False):  # they do check the lists' lengths
        if not _are_alike(entry) or not (any_dtype or len({tensor.dtype for tensor in entry}) == 1):
            raise RuntimeError(f"{names} must have same dtype, device, and layout")


def _check_mixed_precision(name: str, lists: _Lists) -> None:
    wanted = ("float32 params", "float32 grads", *["bfloat16 optimizer states"] * 2, "bfloat16 max_exp_avg_sqs")
    for position, tensors in enumerate(lists):
        if tensors and tensors[0].dtype != (torch.float32 if position < 2 else torch.bfloat16):
            found = name_of(tensors[0].dtype)
            raise RuntimeError(f"Mixed-precision fused {name} requires {wanted[position]}, got {found}")


def _adam(name: str, step: Callable[..., None], *arguments: list[Tensor], **options: Any) -> None:
    parameters, gradients, *states, steps = arguments
    is_mixed = bool(parameters and states[0]) and parameters[0].dtype != states[0][0].dtype
    last = "exp_avg_sqs, and max_exp_avg_sqs" if options["amsgrad"] else "and exp_avg_sqs"
    _check(arguments[:5], f"params, grads, exp_avgs, {last}", any_dtype=is_mixed)
    if not is_mixed:
        return step(*arguments, **options)
    _check_mixed_precision(name, arguments[:5])
    widened = [[tensor.float() for tensor in tensors] for tensors in states]
    step(parameters, gradients, *widened, steps, **options)
    for tensors, updated in zip(states, widened, strict=True):
        for tensor, values in zip(tensors, updated, strict=True):
            tensor.copy_(values)


kernel("_fused_adam_", "_fused_adam_.tensor_lr")(partial(_adam, "Adam", torch._fused_adam_))
kernel("_fused_adamw_", "_fused_adamw_.tensor_lr")(partial(_adam, "AdamW", torch._fused_adamw_))


@kernel("_fused_sgd_", "_fused_sgd_.tensor_lr")
def _sgd(*lists: Any, **options: Any) -> None:
    _check(lists, "params, grads, and momentum_buffer_list" if lists[2] else "params and grads")
    torch._fused_sgd_(*lists, **options)


@kernel("_fused_adagrad_", "_fused_adagrad_.tensor_lr")
def _adagrad(*lists: Any, **options: Any) -> None:
    _check(lists[:3], "params, grads, and state_sums")
    torch._fused_adagrad_(*lists, **options)
