"""Matrix products with `out_dtype`, and the convolutions that only CUDA has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import deliver, kernel, wide


def _product(function: Callable[..., Tensor], *arguments: Any, out: Tensor | None = None, **scales: Any) -> Tensor:
    *operands, dtype = arguments
    left, right = operands[-2:]
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype not in (left.dtype, wide(left.new_empty(0)).dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if operands[0].dtype not in (left.dtype, dtype):
        raise RuntimeError(f"self dtype must match either out_dtype or {'mat1' if left.dim() == 2 else 'batch1'} dtype")
    if out is not None and out.dtype != dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    return deliver(function(*map(wide, operands), **scales).to(dtype), out)


for _name in ("mm", "addmm", "bmm", "baddbmm"):
    kernel(f"{_name}.dtype", f"{_name}.dtype_out")(partial(_product, getattr(torch, _name)))


def _wide_convolution(source: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    *steps, groups = geometry
    operands = (wide(source), wide(weight), None if bias is None else wide(bias))
    return torch.convolution(*operands, *steps, False, [0], groups)  # type: ignore[call-arg,arg-type]


@kernel("_conv_depthwise2d", "_conv_depthwise2d.out", "conv_depthwise3d")
def _depthwise(source: Tensor, weight: Tensor, _: list[int], bias: Any, *geometry: Any, out: Any = None) -> Tensor:
    return deliver(_wide_convolution(source, weight, bias, *geometry, source.size(1)).to(source.dtype), out)


@kernel("cudnn_convolution_relu")
def _convolution_relu(source: Tensor, *arguments: Any) -> Tensor:
    """`torch.jit.optimize_for_inference` puts this and the next into a graph."""
    return _wide_convolution(source, *arguments).relu_().to(source.dtype)


@kernel("cudnn_convolution_add_relu")
def _convolution_add_relu(source: Tensor, weight: Tensor, other: Tensor, alpha: Any, *arguments: Any) -> Tensor:
    result = _wide_convolution(source, weight, *arguments)
    return result.add_(other, alpha=1 if alpha is None else alpha).relu_().to(source.dtype)
