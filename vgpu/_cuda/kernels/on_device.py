"""Ops that read no data themselves, and so run on the device tensors."""

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import kernel


@kernel("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", on_device=True)
@kernel("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor", on_device=True)
def _use_library(*_: object) -> bool:
    return False  # so that ctc_loss takes torch's own kernel


@kernel("narrow_copy", on_device=True)
def _narrow_copy(source: Tensor, dim: int, start: int, length: int) -> Tensor:
    """The CPU has a kernel of its own, with other errors."""
    return source.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)
