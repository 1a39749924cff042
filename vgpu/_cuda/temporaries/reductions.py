"""The temporaries of reductions, after the launch plan in torch's Reduce.cuh."""

import math

import torch
from torch import Tensor

from vgpu._cuda import cards
from vgpu._cuda.ops.dtypes import HALVES
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.temporaries.registry import Sizes, divide_up, takes
from vgpu.bridge._recipe import Temporaries


def _power_of_two(number: int, most: int) -> int:
    return min(1 << max(number.bit_length() - 1, 0), most)


def _coalesced(source: Tensor, dims: list[int]) -> list[tuple[int, int]]:
    """Sizes and strides, the fastest first."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted((source.stride(dim), source.size(dim)) for dim in dims if source.size(dim) != 1):
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    return runs


def _partial_results(source: Tensor, dims: list[int], accumulator: int) -> Sizes:
    """When several thread blocks share an output, they take a buffer for their results and one for counters."""
    reduced, kept = _coalesced(source, dims), _coalesced(source, [d for d in range(source.dim()) if d not in dims])
    inputs, outputs = (math.prod(size for size, _ in runs) for runs in (reduced, kept))
    if not reduced or not inputs * outputs:
        return
    along_rows = not kept or reduced[0][1] < kept[0][1]
    across, down = (inputs, outputs) if along_rows else (outputs, inputs)
    vector = 1
    if along_rows and reduced == [(inputs, 1)] and inputs >= 128:
        across //= 8 if source.dtype in HALVES else 4
    elif not along_rows and kept[0][1] == 1:
        vector = math.gcd(4, kept[0][0], *(stride for _, stride in reduced + kept[1:]))
        across //= vector
    threads = 512 // vector
    height = _power_of_two(down, threads // _power_of_two(across, 32))
    width = _power_of_two(across, threads // height)
    each = divide_up(inputs, width if along_rows else 1)
    if each < min(height * 16, 256) or (each := divide_up(each, height)) < 256:
        return
    grid = divide_up(outputs // vector, 1 if along_rows else width)
    target = cards.profile.multiprocessors * (cards.profile.threads_per_multiprocessor // (width * height))
    sharing = max(min(divide_up(target, grid), divide_up(each, 16)), divide_up(each, 256))
    if grid <= target and sharing > 1:
        yield accumulator * outputs * sharing * (1 if along_rows else width * vector)
        yield 4 * grid


@takes(Temporaries.ALWAYS, "sum", "nansum", "mean", "prod", "norm", "linalg_vector_norm", "amax", "amin", "all", "any")
@takes(Temporaries.ALWAYS, "max", "min", "argmax", "argmin", "var", "std", "var_mean", "std_mean")
def _reduction(call: OpCall) -> Sizes:
    source, dim = call["self"], call.get("dim")
    if "other" in call.parameters or not source.dim():
        return
    dtype = call.dtype("dtype") or source.dtype
    if call.name in ("sum", "nansum", "prod") and not (
        call.get("dtype") or dtype.is_floating_point or dtype.is_complex
    ):
        dtype = torch.int64
    if dtype != source.dtype and not (source.dtype in HALVES and dtype == torch.float32):
        yield source.numel() * dtype.itemsize  # the input is converted first
    holds_more = call.name.startswith(("arg", "var", "std")) or (call.name in ("max", "min") and dim is not None)
    dims = [dim] if isinstance(dim, int) else dim or range(source.dim())
    yield from _partial_results(source, [d % source.dim() for d in dims], 16 if holds_more else max(dtype.itemsize, 4))
