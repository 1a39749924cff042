"""NCCL's reductions in terms of gloo's, which lacks some of its operators and dtypes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import ReduceOp

from vgpu._cuda import cards
from vgpu._cuda.distributed.queues import native
from vgpu._cuda.ops.dtypes import FLOAT8

_Kind: Any = ReduceOp.RedOpType
_BITWISE = (_Kind.BAND, _Kind.BOR, _Kind.BXOR)
_OPERATORS: dict[Any, Callable[..., torch.Tensor]] = {
    _Kind.SUM: torch.add,
    _Kind.PRODUCT: torch.mul,
    _Kind.MIN: torch.minimum,
    _Kind.MAX: torch.maximum,
}


class Reduction:
    """Raises for what NCCL refuses."""

    def __init__(self, number: int, factor: float, dtype: torch.dtype, ranks: int) -> None:
        self._kind, self._factor, self._ranks = _Kind(number), factor, ranks
        self._dtype = dtype.to_real() if dtype.is_complex else dtype
        self._is_float8 = dtype.is_floating_point and dtype.itemsize == 1
        if self._kind in _BITWISE:
            raise ValueError(f"Cannot use ReduceOp.{self._kind.name} with NCCL")
        if self._is_float8 and (dtype not in FLOAT8 or cards.profile.capability[0] < 9):
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        if self._kind == _Kind.AVG and dtype == torch.bool:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        if self._kind == _Kind.PREMUL_SUM and (self._is_float8 or not self._dtype.is_floating_point):
            raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
        if dtype.is_complex and self._kind in (_Kind.PRODUCT, _Kind.MIN, _Kind.MAX):
            raise ValueError(f"ReduceOp.{self._kind.name} is not supported on complex tensors")
        self._averages, self._scales = self._kind == _Kind.AVG, self._kind == _Kind.PREMUL_SUM
        kind = _Kind.SUM if self._averages or self._scales else self._kind
        if dtype == torch.bool and kind == _Kind.SUM:
            kind = _Kind.MAX  # a sum of bytes could wrap round to False
        self.gloo_op, self._operator = ReduceOp(kind), _OPERATORS[kind]
        self._carrier = torch.uint8 if dtype == torch.bool else self._dtype

    def contribution(self, data: torch.Tensor, *, may_overwrite: bool) -> torch.Tensor:
        """What gloo is to combine, and overwrite, for a rank's bytes."""
        values = data.view(self._carrier)
        if self._is_float8:
            values = values.float()
        elif not may_overwrite:
            values = values.clone()
        if self._averages and values.is_floating_point():
            return values.div_(self._ranks)  # first, so that a sum of halves does not overflow
        return values.mul_(self._factor) if self._scales else values

    def combine(self, contributions: Sequence[torch.Tensor]) -> torch.Tensor:
        """In their order, so that every rank rounds alike. It overwrites the first."""
        for other in contributions[1:]:
            self._operator(contributions[0], other, out=contributions[0])
        return contributions[0]

    def deliver(self, combined: torch.Tensor, data: torch.Tensor) -> None:
        if self._averages and not combined.is_floating_point():
            combined.div_(self._ranks, rounding_mode="trunc")
        if combined.data_ptr() != data.data_ptr():
            data.copy_((combined.to(self._dtype) if self._is_float8 else combined).view(torch.uint8))


_known = functools.lru_cache(Reduction)


def reduction_of(boxed: Any, dtype: torch.dtype, ranks: int) -> Reduction:
    number, factor, tensor_factor = native("read_reduction")(boxed)
    return _known(number, factor if tensor_factor is None else tensor_factor.item(), dtype, ranks)
