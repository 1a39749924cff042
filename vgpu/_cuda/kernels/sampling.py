"""Random ops that the CPU lacks, in all dtypes or in half precision."""

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import kernel, wide
from vgpu._cuda.ops.dtypes import HALVES


@kernel("_fused_dropout")
def _fused_dropout(source: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(source, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(source, mask, 1 / keep if keep else 0.0), mask


@kernel("_masked_scale")
def _masked_scale(source: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (wide(source) * mask).mul_(scale).to(source.dtype)


@kernel("_standard_gamma", dtypes=HALVES)
def _gamma(alpha: Tensor, generator: torch.Generator) -> Tensor:
    """As on a card, no sample rounds to zero, which is outside the support."""
    samples = torch._standard_gamma(alpha.float(), generator)
    return samples.clamp_(min=torch.finfo(alpha.dtype).tiny).to(alpha.dtype)


@kernel("_sample_dirichlet", dtypes=HALVES)
def _dirichlet(alpha: Tensor, generator: torch.Generator) -> Tensor:
    limits = torch.finfo(alpha.dtype)
    return torch._sample_dirichlet(alpha.float(), generator).clamp_(limits.tiny, 1 - limits.eps).to(alpha.dtype)
