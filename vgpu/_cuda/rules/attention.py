"""What the fused attention kernels refuse once they have been chosen, or when they are called by name."""

import torch
from torch import Tensor

from vgpu._cuda import cards
from vgpu._cuda.ops.dtypes import HALVES
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules import limits
from vgpu._cuda.rules.registry import rule
from vgpu.bridge._recipe import When

_ALIGNMENT = 16  # bytes, from compute capability 8 on


def _batches_and_heads(call: OpCall) -> tuple[int, int]:
    """The ops that `scaled_dot_product_attention` calls have the heads second, and the others last but one."""
    query = call["query"]
    heads = query.size(1 if call.name.startswith("_scaled") else -2)
    return query.size(0) if query.dim() == 4 else 1, heads


@rule("_scaled_dot_product_flash_attention", "_flash_attention_forward", when=When.ALWAYS)
def _flash(call: OpCall) -> None:
    if cards.profile.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if call["query"].dtype not in HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if call["query"].size(-1) > 256:
        raise RuntimeError("FlashAttention forward only supports head dimension at most 256")
    limits.check_grid(*_batches_and_heads(call))


def _is_misaligned(tensor: Tensor, dim: int) -> bool:
    return tensor.size(dim) > 1 and tensor.stride(dim) * tensor.itemsize % _ALIGNMENT != 0


def _check_alignment(call: OpCall) -> None:
    operands, bias = {name: call[name] for name in ("query", "key", "value")}, call["attn_bias"]
    if any(_is_misaligned(tensor, 1) for tensor in operands.values()):
        raise RuntimeError("cutlassF: no kernel found to launch!")
    for dim, letter in enumerate("BHM") if bias is not None and bias.dim() == 4 else ():
        if _is_misaligned(bias, dim):
            raise RuntimeError(
                f"attn_bias is not correctly aligned (stride{letter}). attn_bias.stride({dim}) = {bias.stride(dim)}, "
                f"and should be a multiple of {_ALIGNMENT // bias.itemsize}."
            )
    for name, tensor in operands.items():
        if _is_misaligned(tensor, 2):
            raise RuntimeError(f"{name} is not correctly aligned (strideM)")


@rule("_scaled_dot_product_efficient_attention", "_efficient_attention_forward", when=When.ALWAYS)
def _efficient(call: OpCall) -> None:
    dtype, (batches, heads) = call["query"].dtype, _batches_and_heads(call)
    if dtype == torch.float64 or (dtype == torch.bfloat16 and cards.profile.capability < (8, 0)):
        raise RuntimeError("cutlassF: no kernel found to launch!")
    if call.name == "_efficient_attention_forward":
        return limits.check_grid(batches, heads)
    if batches > limits.LARGEST_GRID and call["dropout_p"]:  # without it, the batch is run in parts
        raise RuntimeError(
            "Efficient attention cannot produce valid seed and offset outputs when the batch size exceeds "
            f"({limits.LARGEST_GRID})."
        )
    if cards.profile.capability >= (8, 0):
        _check_alignment(call)
    limits.check_grid(heads)
