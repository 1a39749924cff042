"""NCCL's reductions in terms of gloo's, which lacks some of its operators and dtypes."""

from typing import Any

import torch
from torch._C._distributed_c10d import ReduceOp

from vgpu._cuda import cards

_Kind: Any = ReduceOp.RedOpType
_BITWISE = (_Kind.BAND, _Kind.BOR, _Kind.BXOR)
_HOPPER_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Reduction:
    """Raises for what NCCL refuses. `dtype` is that of the real numbers that are combined."""

    def __init__(self, boxed: Any, dtype: torch.dtype, ranks: int) -> None:
        number, self._factor, tensor_factor = torch.ops._vgpu.read_reduction.default(boxed)
        self._kind, self._ranks, self._dtype = _Kind(number), ranks, dtype.to_real() if dtype.is_complex else dtype
        self._is_float8 = dtype.is_floating_point and dtype.itemsize == 1
        if self._kind in _BITWISE:
            raise ValueError(f"Cannot use ReduceOp.{self._kind.name} with NCCL")
        if self._is_float8 and (dtype not in _HOPPER_FLOAT8 or cards.profile.capability[0] < 9):
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        if self._kind == _Kind.AVG and dtype == torch.bool:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        if self._kind == _Kind.PREMUL_SUM and (self._is_float8 or not self._dtype.is_floating_point):
            raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
        if dtype.is_complex and self._kind in (_Kind.PRODUCT, _Kind.MIN, _Kind.MAX):
            raise ValueError(f"ReduceOp.{self._kind.name} is not supported on complex tensors")
        if tensor_factor is not None:
            self._factor = tensor_factor.item()
        self.gloos = _Kind.SUM if self._kind in (_Kind.AVG, _Kind.PREMUL_SUM) else self._kind
        if dtype == torch.bool and self._kind == _Kind.SUM:
            self.gloos = _Kind.MAX  # a sum of bytes could wrap round to False

    def contribution(self, data: torch.Tensor, *, may_overwrite: bool) -> torch.Tensor:
        """What gloo is to combine, and overwrite, for a rank's bytes."""
        values = data.view(torch.uint8 if self._dtype == torch.bool else self._dtype)
        if self._is_float8:
            values = values.float()
        elif self._dtype in (torch.uint32, torch.uint64):
            values = values.view(torch.int32 if self._dtype == torch.uint32 else torch.int64)
            if self._kind not in (_Kind.SUM, _Kind.PRODUCT):  # the only ones that do not depend on the sign
                raise NotImplementedError(f"vgpu does not support ReduceOp.{self._kind.name} on {self._dtype}")
        if not may_overwrite:
            values = values.clone()
        if self._kind == _Kind.AVG and values.is_floating_point():
            return values.div_(self._ranks)  # first, so that a sum of halves does not overflow
        return values.mul_(self._factor) if self._kind == _Kind.PREMUL_SUM else values

    def deliver(self, combined: torch.Tensor, data: torch.Tensor) -> None:
        if self._kind == _Kind.AVG and not combined.is_floating_point():
            combined.div_(self._ranks, rounding_mode="trunc")
        if combined.data_ptr() != data.data_ptr():
            data.copy_((combined.to(self._dtype) if self._is_float8 else combined).view(torch.uint8))
