"""Sums that a card takes in a wider dtype than the CPU, where widening the whole op (widening.py) would not do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import deliver, kernel, wide

_LARGEST_HALF = torch.finfo(torch.float16).max
_NONE, _MEAN = 0, 1  # at::Reduction

_aten = torch.ops.aten


def _softmax(op: Callable[..., Tensor], source: Tensor, dim: int, to_float: bool, *, out: Any = None) -> Tensor:
    if to_float:
        return deliver(op(source.float(), dim, False), out)
    if source.dim() and source.size(dim) > _LARGEST_HALF:  # the CPU's sum of a row would overflow
        return deliver(op(wide(source), dim, False).to(source.dtype), out)
    return deliver(op(source, dim, False), out)


for _name in ("_softmax", "_log_softmax"):
    kernel(_name, f"{_name}.out", dtypes=[torch.float16])(partial(_softmax, getattr(torch, _name)))


@kernel("nansum", "nansum.out", dtypes=[torch.complex32, torch.complex64, torch.complex128])
def _nansum(
    source: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    dtype = dtype or (source.dtype if out is None else out.dtype)
    values = source.to(torch.complex64 if dtype == torch.complex32 else dtype)
    return deliver(values.masked_fill(values.isnan(), 0).sum(dim, keepdim).to(dtype), out)


@kernel("nll_loss_forward", dtypes=[torch.float16])
def _nll_loss(source: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The CPU's sum overflows before it is divided."""
    loss, total = _aten.nll_loss_forward.default(source, target, weight, reduction, ignored)
    if reduction != _MEAN or (loss.isfinite() and total.isfinite()):
        return loss, total
    classes = target[target != ignored].long()
    divisor = classes.numel() if weight is None else weight[classes].sum(dtype=torch.float32)
    each = _aten.nll_loss_forward.default(source, target, weight, _NONE, ignored)[0]
    return (each.sum(dtype=torch.float32) / divisor).to(source.dtype), total
