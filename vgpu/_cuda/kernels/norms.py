"""Fused RMS norm, batch norm in half precision, and the steps of it that `SyncBatchNorm` takes one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import deliver, kernel, wide
from vgpu._cuda.ops.dtypes import HALVES, name_of


@kernel("_fused_rms_norm")
def _rms_norm(source: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    values = wide(source.contiguous())
    eps = torch.finfo(values.dtype).eps if eps is None else eps
    factor = values.square().mean(list(range(-len(shape), 0)), keepdim=True).add_(eps).rsqrt_()
    result = values * factor
    return (result if weight is None else result.mul_(weight)).to(source.dtype), factor


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor, source: Tensor, shape: list[int], factor: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    normal, gradient = wide(source.contiguous()) * factor, wide(gradient.contiguous())
    to_source = to_weight = None
    if wanted[0]:
        scaled = gradient if weight is None else gradient * weight
        along = (scaled * normal).mean(list(range(-len(shape), 0)), keepdim=True)
        to_source = (normal * along).neg_().add_(scaled).mul_(factor).to(source.dtype)
    if wanted[1] and weight is not None:
        to_weight = (gradient * normal).sum_to_size(weight.shape).to(weight.dtype)
    return to_source, to_weight


def _in_float32(tensors: tuple[Any, ...]) -> list[Any]:
    return [wide(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors]


def _check_parameters(source: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    """They have the input's dtype, or are both float32 for half-precision input."""
    given = {name: tensor.dtype for name, tensor in (("weight", weight), ("bias", bias)) if tensor is not None}
    is_mixed = source.dtype in HALVES and next(iter(given.values()), source.dtype) != source.dtype
    expected = torch.float32 if is_mixed else source.dtype
    for name, dtype in given.items():
        if dtype != expected:
            raise RuntimeError(f"Expected {name} to have type {name_of(expected)} but got {name_of(dtype)}")


def _batch_norm(op: Callable[..., Any], source: Tensor, *arguments: Any) -> Any:
    """A card keeps the statistics of half-precision input in float32. The CPU does if the parameters are float32."""
    _check_parameters(source, *arguments[:2])
    widened = _in_float32(arguments)
    widened[0] = torch.ones(source.size(1), device="cpu", dtype=torch.float32) if widened[0] is None else widened[0]
    results = op(source, *widened)
    for running, updated in zip(arguments[2:4], widened[2:4], strict=True):
        if updated is not running:
            running.copy_(updated)
    return results


for _name in ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"):
    kernel(_name, dtypes=HALVES)(partial(_batch_norm, getattr(torch.ops.aten, _name).default))
kernel("_native_batch_norm_legit.no_stats", dtypes=HALVES)(
    partial(_batch_norm, torch.ops.aten._native_batch_norm_legit.no_stats)
)


def _batch_norm_backward(op: Callable[..., Any], gradient: Tensor, source: Tensor, *arguments: Any) -> Any:
    weight, widened = arguments[0], _in_float32(arguments)
    widened[0] = torch.ones(source.size(1), device="cpu", dtype=torch.float32) if weight is None else widened[0]
    to_source, *others = op(gradient, source, *widened)
    return to_source, *(part if part is None or weight is None else part.to(weight.dtype) for part in others)


for _name in ("native_batch_norm_backward", "batch_norm_backward"):
    kernel(_name, dtypes=HALVES)(partial(_batch_norm_backward, getattr(torch.ops.aten, _name).default))


def _others(source: Tensor) -> list[int]:
    return [0, *range(2, source.dim())]


def _by_channel(values: Tensor, source: Tensor) -> Tensor:
    return wide(values).view(-1, *[1] * (source.dim() - 2))


@kernel("batch_norm_stats")
def _stats(source: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(wide(source), _others(source), correction=0)
    return mean, variance.add_(eps).rsqrt_()


@kernel("batch_norm_elemt", "batch_norm_elemt.out")
def _apply(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    factor = invstd if weight is None else invstd * weight
    result = (wide(source) - _by_channel(mean, source)).mul_(_by_channel(factor, source))
    return deliver((result if bias is None else result.add_(_by_channel(bias, source))).to(source.dtype), out)


@kernel("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def _gather(
    source: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    weights = (means.new_full(means.shape[:1], counts) if isinstance(counts, int) else counts).to(means.dtype)[:, None]
    total = weights.sum()
    mean = (means * weights).sum(0) / total
    spreads = (invstds.pow(-2) - eps + (means - mean).square()) * weights
    squares = spreads.where(weights > 0, 0).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.copy_(wide(running) * (1 - momentum) + value * momentum)
    return mean, (squares / total + eps).rsqrt_()


@kernel("batch_norm_backward_reduce")
def _backward_sums(
    gradient: Tensor, source: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    plain = wide(gradient).sum(_others(source))
    centred = (wide(source) - _by_channel(mean, source)).mul_(gradient).sum(_others(source))
    dtype = plain.dtype if weight is None else weight.dtype
    return (
        *((plain, centred) if wanted[0] else (None, None)),
        (centred * invstd).to(dtype) if wanted[1] else None,
        plain.to(dtype, copy=True) if wanted[2] else None,
    )


@kernel("batch_norm_backward_elemt")
def _backward_apply(
    gradient: Tensor,
    source: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    result = (wide(source) - _by_channel(mean, source)).mul_(_by_channel(-centred * invstd.square() / total, source))
    result.add_(gradient).sub_(_by_channel(plain / total, source))
    return result.mul_(_by_channel(invstd if weight is None else invstd * weight, source)).to(source.dtype)
