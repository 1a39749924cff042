"""Where cuSOLVER offers other methods than the CPU's LAPACK."""

from typing import Any

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import deliver, kernel

_aten = torch.ops.aten


@kernel("linalg_lstsq.out")
def _lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None, **outs: Tensor) -> Any:
    if driver is not None and driver.lower() != "gels":
        raise RuntimeError("torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA")
    return _aten.linalg_lstsq.out(a, b, rcond, driver="gels", **outs)


def _eliminate(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """LU without pivoting: the two factors in one matrix, the pivots, and where the first zero pivot is."""
    if matrices.dim() < 2:
        raise RuntimeError(f"torch.lu_factor: Expected tensor with 2 or more dimensions. Got size: {matrices.shape}")
    if matrices.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        return tuple(_aten.linalg_lu_factor_ex.default(matrices))  # for its error
    factors, steps = matrices.mT.clone(memory_format=torch.contiguous_format).mT, min(matrices.shape[-2:])
    info = matrices.new_zeros(matrices.shape[:-2], dtype=torch.int32)
    for step in range(steps):
        pivot, column = factors[..., step, step], factors[..., step + 1 :, step]
        info.masked_fill_((pivot == 0) & (info == 0), step + 1)
        column.div_(pivot.masked_fill(pivot == 0, 1).unsqueeze(-1))
        factors[..., step + 1 :, step + 1 :].sub_(column.unsqueeze(-1) * factors[..., step : step + 1, step + 1 :])
    pivots = torch.arange(1, steps + 1, dtype=torch.int32, device="cpu").repeat(*matrices.shape[:-2], 1)
    return factors, pivots, info


@kernel("linalg_lu_factor_ex", "linalg_lu_factor_ex.out")
def _lu_factor(matrices: Tensor, *, pivot: bool = True, check_errors: bool = False, **outs: Tensor) -> Any:
    if pivot:
        return _aten.linalg_lu_factor_ex(matrices, check_errors=check_errors, **outs)
    results = _eliminate(matrices)
    if check_errors:
        _aten._linalg_check_errors(results[2], "torch.linalg.lu_factor_ex", is_matrix=matrices.dim() == 2)
    return tuple(map(deliver, results, map(outs.get, ("LU", "pivots", "info"))))


@kernel("linalg_lu", "linalg_lu.out")
def _lu(matrices: Tensor, *, pivot: bool = True, **outs: Tensor) -> Any:
    if pivot:
        return _aten.linalg_lu(matrices, **outs)
    results = torch.lu_unpack(*_eliminate(matrices)[:2], unpack_pivots=False)
    return tuple(map(deliver, results, map(outs.get, "PLU")))


@kernel("_linalg_svd", "_linalg_svd.U")
def _svd(*arguments: Any, driver: str | None = None, **outs: Tensor) -> Any:
    if driver not in (None, "gesvd", "gesvdj", "gesvda"):
        raise RuntimeError(f"torch.linalg.svd: unknown svd driver {driver} in svd_cusolver computation.")
    return _aten._linalg_svd(*arguments, **outs)
