"""Dtypes that the CPU's kernel takes and a card's does not. The tests hold this table to torch's OpInfo."""

import torch

from vgpu._cuda.ops.dtypes import FLOAT8, HALVES, INTEGERS, name_of
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules.registry import rule

# The name of CUDA's kernel in the error, the dtypes, and the ops.
_LACKING = (
    ("addmm_cuda", INTEGERS + FLOAT8, ("mm", "addmm", "addmm_", "_addmm_activation", "addbmm", "addbmm_")),
    ("mul_cuda", FLOAT8, ("mul", "mul_")),
    ("baddbmm_cuda", INTEGERS + FLOAT8, ("bmm", "baddbmm", "baddbmm_")),
    ("addmv_impl_cuda", INTEGERS, ("addmv", "addmv_")),
    ("dot", INTEGERS, ("dot", "vdot")),
    ("slow_conv2d_cuda", INTEGERS, ("convolution", "_convolution", "_slow_conv2d_forward")),
    ("max_pool2d_with_indices_out_cuda_frame", INTEGERS, ("max_pool2d_with_indices",)),
    ("max_pool3d_with_indices_out_frame", INTEGERS, ("max_pool3d_with_indices",)),
    ("avg_pool2d_out_cuda_frame", INTEGERS, ("avg_pool2d",)),
    ("avg_pool3d_out_cuda", INTEGERS, ("avg_pool3d",)),
    ("upsample_bilinear2d_out_frame", INTEGERS, ("upsample_bilinear2d", "_upsample_bilinear2d_aa")),
    ("upsample_bicubic2d_out_frame", INTEGERS, ("upsample_bicubic2d", "_upsample_bicubic2d_aa")),
    ("igamma_cuda", HALVES, ("igamma", "igamma_")),
    ("igammac_cuda", HALVES, ("igammac", "igammac_")),
    ("histc", HALVES, ("histc",)),
)


def _not_implemented(kernel: str, dtype: torch.dtype) -> NotImplementedError:
    return NotImplementedError(f"\"{kernel}\" not implemented for '{name_of(dtype)}'")


def _refuse(kernel: str, dtypes: tuple[torch.dtype, ...], ops: tuple[str, ...]) -> None:
    @rule(*ops, dtypes=dtypes)
    def check(call: OpCall) -> None:
        operands = [tensor for name, tensor in call.tensors() if name != "indices"]
        # Mixed dtypes are promoted, or get the CPU's error. An empty product returns before it picks a kernel.
        found = {tensor.dtype for tensor in operands}
        if len(found) == 1 and (dtype := found.pop()) in dtypes and all(tensor.numel() for tensor in operands):
            raise _not_implemented("addmm_sparse_cuda" if any(t.is_sparse for t in operands) else kernel, dtype)


for _entry in _LACKING:
    _refuse(*_entry)
if torch.__version__ < "2.14":
    _refuse("angle_cuda", HALVES, ("angle",))


@rule("scatter_reduce", "scatter_reduce_", dtypes=[torch.bool])
def _scatter_reduce(call: OpCall) -> None:
    if call["self"].dtype == torch.bool and call["reduce"] in ("prod", "amin", "amax") and call["index"].numel():
        raise _not_implemented("cuda_scatter_gather_base_kernel_func", torch.bool)


@rule("native_dropout_backward", dtypes=INTEGERS)  # not bool too: every call has a bool mask
def _dropout_backward(call: OpCall) -> None:
    if call["grad_output"].dtype in INTEGERS:
        raise _not_implemented("masked_scale", call["grad_output"].dtype)


@rule("_amp_foreach_non_finite_check_and_unscale_", dtypes=[torch.bfloat16])
def _unscale(call: OpCall) -> None:
    if any(gradient.dtype == torch.bfloat16 for gradient in call["self"]):
        raise _not_implemented("_amp_foreach_non_finite_check_and_unscale_cuda", torch.bfloat16)


@rule("_embedding_bag_per_sample_weights_backward", dtypes=[torch.bfloat16])
def _bag_weights_backward(call: OpCall) -> None:
    if call["grad"].dtype == torch.bfloat16:
        raise _not_implemented("_embedding_bag_per_sample_weights_backward_cuda", torch.bfloat16)


@rule("mm", "addmm", "addmm_", sparse_dtypes=HALVES)
def _coo_product(call: OpCall) -> None:
    left, right = call["mat1" if "mat1" in call.parameters else "self"], call["mat2"]
    if left.is_sparse and right.layout == torch.strided and left.dtype == right.dtype in HALVES and left._nnz():
        raise _not_implemented("addmm_sparse_cuda", left.dtype)
