"""Ops that have no deterministic CUDA kernel, after the alerts that torch's CUDA wheel calls."""

import warnings
from collections.abc import Callable

import torch
from torch._prims_common import alert_not_deterministic

from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules.registry import rule
from vgpu.bridge._recipe import When

# The CPU refuses max_unpool and put_ without `accumulate` too.
_ALWAYS = {
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_out_cuda",
    "max_pool3d_with_indices_backward": "max_pool3d_with_indices_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    # torch.nn.functional.pad avoids these three in deterministic mode.
    "replication_pad1d_backward": "replication_pad1d_backward_cuda",
    "replication_pad2d_backward": "replication_pad2d_backward_cuda",
    "replication_pad3d_backward": "replication_pad3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
}

_SOMETIMES: dict[str, tuple[str, Callable[[OpCall], bool]]] = {
    "nll_loss2d_forward": ("nll_loss2d_forward_out_cuda_template", lambda call: call["reduction"] != 0),
    "_embedding_bag_dense_backward": ("embedding_bag_backward_cuda_max", lambda call: call["mode"] == 2),
    "put_": ("put_", lambda call: call["accumulate"]),
    "histc": ("_histc_cuda with floating point input", lambda call: call["self"].is_floating_point()),
    "bincount": ("_bincount_cuda", lambda call: call["weights"] is not None),
    "median": ("median CUDA with indices output", lambda call: call.get("dim") is not None),
    "nanmedian": ("median CUDA with indices output", lambda call: call.get("dim") is not None),
    "scatter_reduce": ("scatter_reduce_cuda_prod_", lambda call: call["reduce"] == "prod"),
    "scatter_reduce_": ("scatter_reduce_cuda_prod_", lambda call: call["reduce"] == "prod"),
    "scatter": ("scatter_reduce_cuda_kernel", lambda call: call.get("src") is not None and bool(call.get("reduce"))),
    "scatter_": ("scatter_reduce_cuda_kernel", lambda call: call.get("src") is not None and bool(call.get("reduce"))),
    "index_reduce": ("index_reduce_cuda", lambda call: True),
    "index_reduce_": ("index_reduce_cuda", lambda call: True),
}


@rule(*_ALWAYS, *_SOMETIMES, when=When.DETERMINISTIC)
def _check(call: OpCall) -> None:
    if call.name in _ALWAYS:
        alert_not_deterministic(_ALWAYS[call.name])
    elif _SOMETIMES[call.name][1](call):
        alert_not_deterministic(_SOMETIMES[call.name][0])


_ATTENTION = {
    "_scaled_dot_product_flash_attention_backward": "Flash Attention",
    "_flash_attention_backward": "Flash Attention",
    "_scaled_dot_product_efficient_attention_backward": "Memory Efficient attention",
    "_efficient_attention_backward": "Memory Efficient attention",
    "_scaled_dot_product_cudnn_attention_backward": "cuDNN Attention",
}
_warned: set[str] = set()


@rule(*_ATTENTION, when=When.DETERMINISTIC)
def _attention(call: OpCall) -> None:
    """These have a deterministic way, which `warn_only` does not choose."""
    kernel = _ATTENTION[call.name]
    if torch.get_deterministic_debug_mode() == 1 and (kernel not in _warned or torch.is_warn_always_enabled()):
        _warned.add(kernel)
        warnings.warn(
            f"{kernel} defaults to a non-deterministic algorithm. To explicitly enable determinism call "
            "torch.use_deterministic_algorithms(True, warn_only=False).",
            stacklevel=2,
        )
