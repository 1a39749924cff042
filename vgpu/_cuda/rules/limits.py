"""Calls that are too large for a kernel's grid, its shared memory, its 32-bit indices or its 25 dimensions."""

import itertools
import math

import torch
from torch import Tensor

from vgpu._cuda import errors
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules.registry import rule
from vgpu.bridge._recipe import When

LARGEST_GRID = 65535  # along its second and third axes
INT_MAX = 2**31 - 1
_MOST_DIMS = 25  # the bridge shows every call with more
_SHARED_MEMORY, _WARP = 48 << 10, 32

_TOO_MANY_DIMS = {
    "median": "CUDA Tensors cannot have more than 25 dimensions",
    "nanmedian": "CUDA Tensors cannot have more than 25 dimensions",
    "kthvalue": "cannot operate on more than 25 dimensions",
    "topk": "input tensor has too many dimensions",
    "index_select": "Tensor too large or too many (> 25) dimensions",
    "nonzero": "nonzero is not supported for tensor with more than 25 dimensions",
}
_PADS = "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d".split()


def check_grid(*sizes: int) -> None:
    if max(sizes) > LARGEST_GRID:
        is_cuda_12 = str(torch.version.cuda).startswith("12")
        raise errors.cuda_error(errors.INVALID_CONFIGURATION if is_cuda_12 else errors.INVALID_VALUE)


def _is_elementwise(call: OpCall) -> bool:
    name, _, overload = call.op.partition(".")
    if "::" in name or name == "copy_":
        return name == "copy_" and call["self"].device == call["src"].device
    return torch.Tag.pointwise in getattr(getattr(torch.ops.aten, name), overload or "default").tags


def check_elementwise(call: OpCall) -> None:
    """Dimensions that follow each other in every operand's memory are merged first."""
    operands = [tensor for _, tensor in call.tensors() if tensor.layout == torch.strided and not tensor.is_nested]
    if max(map(Tensor.dim, operands), default=0) <= _MOST_DIMS or not _is_elementwise(call):
        return
    operands = list(torch.broadcast_tensors(*(tensor for tensor in operands if tensor.numel())))
    dims = [dim for dim, size in enumerate(operands[0].shape) if size > 1] if operands else []
    merged = {
        inner
        for inner, outer in itertools.permutations(dims, 2)
        if all(tensor.stride(outer) == tensor.stride(inner) * tensor.size(inner) for tensor in operands)
    }
    if len(dims) - len(merged) > _MOST_DIMS:
        raise RuntimeError(f"tensor has too many (>{_MOST_DIMS}) dims")


@rule(*_TOO_MANY_DIMS)
def _dimensions(call: OpCall) -> None:
    if call["self"].dim() > _MOST_DIMS and (call.get("dim") is not None or call.name == "nonzero"):
        raise RuntimeError(_TOO_MANY_DIMS[call.name])


@rule(*_PADS, *(f"{name}_backward" for name in _PADS), when=When.LARGE)
def _padding(call: OpCall) -> None:
    for name, text in (("self", "input"), ("grad_output", "output gradient")):
        if name in call.parameters and call[name].numel() > INT_MAX:
            raise RuntimeError(f"{text} tensor must fit into 32-bit index math")


@rule("sort", when=When.LARGE)
def _sort(call: OpCall) -> None:
    if call["self"].dim() and call["self"].size(call["dim"]) > INT_MAX:
        raise RuntimeError("The dimension being sorted can not have more than INT_MAX elements.")


@rule("_unique", "_unique2", when=When.LARGE)
def _unique(call: OpCall) -> None:
    if (count := call["self"].numel()) > INT_MAX:
        raise RuntimeError(f"num_inp {count} is too big to for CUB")


def _taps(call: OpCall, axis: int) -> int:
    """How many of the input's pixels the filter may cover along that axis."""
    source, target, factor = call["self"].size(2 + axis), call["output_size"][axis], call[f"scales_{'hw'[axis]}"]
    if call["align_corners"]:
        scale = (source - 1) / (target - 1) if target > 1 else 0
    else:
        scale = 1 / factor if factor and factor > 0 else source / max(target, 1)
    return 1 + 2 * math.ceil((1 if "bilinear" in call.name else 2) * max(scale, 1))


@rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", when=When.ALWAYS)
def _antialiased_resize(call: OpCall) -> None:
    """A block of threads keeps its filter's weights in shared memory, and has as many rows as fit there."""
    if call["self"].dim() != 4 or len(call["output_size"]) != 2 or not call["self"].is_floating_point():
        return
    itemsize, for_columns, for_each_row = call["self"].itemsize, _taps(call, 1) * _WARP, _taps(call, 0) * (_WARP + 1)
    rows = 8 if (for_columns - for_each_row) * itemsize >= _SHARED_MEMORY else 1  # torch's count wraps round below 0
    if (nbytes := (for_columns + rows * for_each_row) * itemsize) > _SHARED_MEMORY:
        raise RuntimeError(
            "Provided interpolation parameters can not be handled with current algorithm implementation. Please "
            f"reduce the scale factor. Too much shared memory required: {nbytes} vs {_SHARED_MEMORY}"
        )
