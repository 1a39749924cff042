"""The temporaries that CUDA's kernels take from the caching allocator, where they can be known.

Recordings from real cards confirm the reductions' and a small indexing backward's. The rest are from torch's source.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vgpu._cuda import cards
from vgpu._cuda.call import Call
from vgpu._cuda.dtypes import HALVES
from vgpu.bridge._recipe import Scratch

_Sizes = Callable[[Call], Iterator[int]]


class Entry(NamedTuple):
    when: Scratch
    sizes: _Sizes


TABLE: dict[str, Entry] = {}  # by name, for all overloads


def _takes(when: Scratch, *names: str) -> Callable[[_Sizes], _Sizes]:
    def add(sizes: _Sizes) -> _Sizes:
        TABLE.update(dict.fromkeys(names, Entry(when, sizes)))
        return sizes

    return add


@cards.compared("temporaries")
def sizes(call: Call) -> list[int]:
    """The bridge remembers the answer, so it must follow from shapes, strides, dtypes and plain arguments alone."""
    return [size for size in TABLE[call.name].sizes(call) if size]


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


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


def _partial_results(source: Tensor, dims: list[int], accumulator: int) -> Iterator[int]:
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
    each = _divide_up(inputs, width if along_rows else 1)
    if each < min(height * 16, 256) or (each := _divide_up(each, height)) < 256:
        return
    grid = _divide_up(outputs // vector, 1 if along_rows else width)
    target = cards.profile.multiprocessors * (cards.profile.threads_per_multiprocessor // (width * height))
    sharing = max(min(_divide_up(target, grid), _divide_up(each, 16)), _divide_up(each, 256))
    if grid <= target and sharing > 1:
        yield accumulator * outputs * sharing * (1 if along_rows else width * vector)
        yield 4 * grid


@_takes(Scratch.ALWAYS, "sum", "nansum", "mean", "prod", "norm", "linalg_vector_norm", "amax", "amin", "all", "any")
@_takes(Scratch.ALWAYS, "max", "min", "argmax", "argmin", "var", "std", "var_mean", "std_mean")
def _reduction(call: Call) -> Iterator[int]:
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


@_takes(Scratch.UNLESS_DENSE, "mm", "addmm", "bmm", "baddbmm")
def _factors(call: Call) -> Iterator[int]:
    """cuBLAS takes matrices by rows or by columns, and torch copies any other."""
    names = [name for name in ("self", "mat1", "mat2", "batch1", "batch2") if name in call.parameters][-2:]
    for factor in map(call.get, names):
        (rows, columns), (down, across) = factor.shape[-2:], factor.stride()[-2:]
        if not ((across == 1 and down >= columns) or (down == 1 and across >= rows)):
            yield factor.nbytes


@_takes(Scratch.UNLESS_CONTIGUOUS, "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
@_takes(Scratch.UNLESS_CONTIGUOUS, "native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm")
@_takes(Scratch.UNLESS_CONTIGUOUS, "_fused_rms_norm_backward", "nll_loss_forward", "cumsum", "topk")
def _contiguous_copies(call: Call) -> Iterator[int]:
    return (t.nbytes for name, t in call.tensors() if not t.is_contiguous() and not call.parameters[name].is_out)


@_takes(Scratch.UNLESS_DENSE, "copy_")
def _staging(call: Call) -> Iterator[int]:
    """Only dense bytes cross between devices."""
    if isinstance(call["src"], Tensor) and call["self"].device != call["src"].device:
        yield call["self"].nbytes


def _sorting(count: int, key_bytes: int = 8) -> Iterator[int]:
    yield count * key_bytes  # the sorted keys
    yield count * 8  # where they came from
    yield count * 8  # the positions that are sorted along
    yield count * (key_bytes + 8)  # the radix sort's second buffers


@_takes(Scratch.ALWAYS, "_index_put_impl_")
def _accumulation(call: Call) -> Iterator[int]:
    if call["accumulate"] and (sizes := [index.numel() for index in call["indices"] if index is not None]):
        yield from [max(sizes) * 8] * 4  # the places and where they came from, before and after sorting
        yield 1 if max(sizes) <= 4096 else max(sizes) * 16  # the radix sort's second buffers


@_takes(Scratch.ALWAYS, "embedding_dense_backward")
def _embedding_gradient(call: Call) -> Iterator[int]:
    gradient, count = call["grad_output"], call["indices"].numel()
    if count > 3072:
        yield from _sorting(count)
        partial_sums = count // 10 + min(count, call["num_weights"])
        yield partial_sums * gradient.size(-1) * max(gradient.itemsize, 4)


@_takes(Scratch.ALWAYS, "sort")
def _sort(call: Call) -> Iterator[int]:
    if call["self"].dim() and call["self"].size(call["dim"]) > 4096:
        yield from list(_sorting(call["self"].numel(), call["self"].itemsize))[2:]


@_takes(Scratch.ALWAYS, "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
def _unreduced_loss(call: Call) -> Iterator[int]:
    if call["reduction"]:
        yield max(tensor.nbytes for _, tensor in call.tensors())


@_takes(Scratch.ALWAYS, "_scaled_dot_product_flash_attention_backward")
def _flash_backward(call: Call) -> Iterator[int]:
    query, key = call["query"], call["key"]
    batches, heads, length, width = query.shape
    rows = batches * heads * _divide_up(length, 128) * 128
    yield rows * 4
    yield rows * _divide_up(width, 32) * 32 * 4  # the query's gradient is summed in float32
    if heads != key.size(1):  # the key's and the value's are made for each query head
        yield from [key.nbytes // key.size(1) * heads] * 2


@_takes(Scratch.ALWAYS, "_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: Call) -> Iterator[int]:
    batches, heads, length, width = call["query"].shape
    yield batches * heads * length * 4
    yield batches * heads * _divide_up(length, 64) * 64 * _divide_up(width, 64) * 64 * 4
