"""Small ops that only CUDA has, and CUDA's own forms of common ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.table import deliver, kernel, wide


def _product(function: Callable[..., Tensor], *arguments: Any, out: Tensor | None = None, **scales: Any) -> Tensor:
    *operands, dtype = arguments
    left, right = operands[-2:]
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype not in (left.dtype, wide(left.new_empty(0)).dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if out is not None and out.dtype != dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    return deliver(function(*map(wide, operands), **scales).to(dtype), out)


for _name in ("mm", "addmm", "bmm", "baddbmm"):
    kernel(f"{_name}.dtype", f"{_name}.dtype_out")(partial(_product, getattr(torch, _name)))


def _softmax(op: Callable[..., Tensor], source: Tensor, dim: int, to_float: bool, *, out: Any = None) -> Tensor:
    return deliver(op(source.float() if to_float else source, dim, False), out)


for _name in ("_softmax", "_log_softmax"):
    kernel(_name, f"{_name}.out", dtypes=[torch.float16])(partial(_softmax, getattr(torch, _name)))


@kernel("nansum", "nansum.out", dtypes=[torch.complex32, torch.complex64, torch.complex128])
def _nansum(
    source: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    dtype = dtype or (source.dtype if out is None else out.dtype)
    values = source.to(torch.complex64 if dtype == torch.complex32 else dtype)
    return deliver(values.masked_fill(values.isnan(), 0).sum(dim, keepdim).to(dtype), out)


@kernel("_fused_dropout")
def _fused_dropout(source: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(source, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(source, mask, 1 / keep), mask


@kernel("_masked_scale")
def _masked_scale(source: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (wide(source) * mask).mul_(scale).to(source.dtype)


@kernel("_conv_depthwise2d", "_conv_depthwise2d.out", "conv_depthwise3d")
def _depthwise(source: Tensor, weight: Tensor, _: list[int], bias: Any, *geometry: Any, out: Any = None) -> Tensor:
    return deliver(_wide_convolution(source, weight, bias, *geometry, source.size(1)).to(source.dtype), out)


@kernel("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", on_device=True)
@kernel("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor", on_device=True)
def _use_library(*_: object) -> bool:
    return False  # so that ctc_loss takes torch's own kernel


@kernel("narrow_copy", on_device=True)
def _narrow_copy(source: Tensor, dim: int, start: int, length: int) -> Tensor:
    """The CPU has a kernel of its own, with other errors."""
    return source.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


def _wide_convolution(source: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    *steps, groups = geometry
    operands = (wide(source), wide(weight), None if bias is None else wide(bias))
    return torch.convolution(*operands, *steps, False, [0], groups)  # type: ignore[call-arg,arg-type]


@kernel("cudnn_convolution_relu")
def _convolution_relu(source: Tensor, *arguments: Any) -> Tensor:
    """`torch.jit.optimize_for_inference` puts this and the next into a graph."""
    return _wide_convolution(source, *arguments).relu_().to(source.dtype)


@kernel("cudnn_convolution_add_relu")
def _convolution_add_relu(source: Tensor, weight: Tensor, other: Tensor, alpha: Any, *arguments: Any) -> Tensor:
    result = _wide_convolution(source, weight, *arguments)
    return result.add_(other, alpha=1 if alpha is None else alpha).relu_().to(source.dtype)
