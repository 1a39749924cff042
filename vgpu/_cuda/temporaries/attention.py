"""Fused attention's temporaries. cuDNN's workspace, and flash attention's for splitting long keys, are not known."""

import torch
from torch import Tensor

from vgpu._cuda import cards
from vgpu._cuda.ops.dtypes import HALVES
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.temporaries.registry import Sizes, divide_up, round_up, takes
from vgpu.bridge._recipe import Temporaries


def _with_heads_inside(*tensors: Tensor) -> Sizes:
    """The kernels take these contiguous by batch, position and head."""
    return (tensor.nbytes for tensor in tensors if not tensor.transpose(1, 2).is_contiguous())


def _ungrouped_gradients(call: OpCall) -> Sizes:
    """The key's and the value's are made for each query head, and then summed."""
    heads, key_heads = call["query"].size(1), call["key"].size(1)
    if heads != key_heads:
        yield from (call[name].nbytes // key_heads * heads for name in ("key", "value"))


@takes(Temporaries.ALWAYS, "_scaled_dot_product_flash_attention_backward")
def _flash_backward(call: OpCall) -> Sizes:
    batches, heads, length, width = call["query"].shape
    rows, splits = batches * heads * round_up(length, 128), 1
    if rows and torch.get_deterministic_debug_mode() == 2:
        splits = divide_up(cards.profile.multiprocessors, batches * heads)
    yield from _with_heads_inside(call["grad_out"], call["out"])
    yield rows * 4
    yield splits * rows * round_up(width, 32 if width <= 128 else 64) * 4  # the query's gradient is summed in float32
    yield from _ungrouped_gradients(call)


@takes(Temporaries.ALWAYS, "_scaled_dot_product_efficient_attention")
def _efficient(call: OpCall) -> Sizes:
    query, width = call["query"], call["value"].size(-1)
    if query.dtype in HALVES and width > 128:  # too wide for registers, so the output is summed in memory
        yield query.shape[:-1].numel() * width * 4


@takes(Temporaries.ALWAYS, "_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: OpCall) -> Sizes:
    (batches, heads, length, width), output = call["query"].shape, call["out"]
    yield from _with_heads_inside(call["grad_out_"])
    yield from _ungrouped_gradients(call)
    yield batches * heads * length * 4
    if output.dtype == torch.float32:  # those sums are made by a product and a reduction, and not by the kernel
        yield from (output.nbytes, -output.nbytes)
    yield batches * heads * round_up(length, 64) * round_up(width, 64) * 4
