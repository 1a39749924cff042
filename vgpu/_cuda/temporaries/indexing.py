"""The temporaries of ops that sort, or that index by other tensors."""

import torch
from torch import Tensor

from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.temporaries.registry import Sizes, Temporary, takes
from vgpu.bridge._recipe import Temporaries

_MASKS = (torch.bool, torch.uint8)
_LONGEST_IN_PLACE = 4096  # a longer row takes a radix sort, which needs second buffers


def _sorting(count: int, key_bytes: int = 8) -> Sizes:
    yield count * 8  # the positions that are sorted along
    yield count * (key_bytes + 8)  # the second buffers


def _sorted_copy(source: Tensor, length: int) -> Sizes:
    yield source.nbytes
    yield source.numel() * 8  # where each value came from
    if length > _LONGEST_IN_PLACE:
        yield from _sorting(source.numel(), source.itemsize)


def _accumulation(count: int) -> Sizes:
    yield from [count * 8] * 4  # the places and where they came from, before and after sorting
    yield 1 if count <= _LONGEST_IN_PLACE else count * 16


@takes(Temporaries.ALWAYS, "_index_put_impl_")
def _put(call: OpCall) -> Sizes:
    """A mask is taken at its worst here, as selecting everything."""
    counts = [index.numel() for index in call["indices"] if index is not None]
    if counts and (call["accumulate"] or (torch.are_deterministic_algorithms_enabled() and call["values"].dim())):
        if not call["self"].is_contiguous():
            yield call["self"].nbytes
        yield from _accumulation(max(counts))


@takes(Temporaries.ALWAYS, "index")
def _select_by_mask(call: OpCall) -> Sizes:
    """A mask is first turned into the coordinates of what it selects."""
    source, indices = call["self"], call["indices"]
    if len(indices) == 1 and indices[0] is not None and indices[0].is_cuda and indices[0].dtype in _MASKS:
        dims = indices[0].dim()
        yield Temporary(8 * dims, per_result_elements=source.shape[dims:].numel() or 1)


@takes(Temporaries.ALWAYS, "masked_select")
def _masked_select(call: OpCall) -> Sizes:
    yield Temporary(8 * max(call["self"].dim(), call["mask"].dim()), per_result_elements=1)


@takes(Temporaries.ALWAYS, "masked_scatter_")
def _masked_scatter(call: OpCall) -> Sizes:
    """The mask is made whole, and then its running count."""
    count, mask = call["self"].numel(), call["mask"]
    if mask.numel() != count or not mask.is_contiguous():
        yield count
    yield count * 8


@takes(Temporaries.ALWAYS, "embedding_dense_backward")
def _embedding_gradient(call: OpCall) -> Sizes:
    gradient, count = call["grad_output"], call["indices"].numel()
    if not gradient.is_contiguous():
        yield gradient.nbytes
    if count > 3072:
        yield from [count * 8] * 2  # the sorted indices, and where they came from
        yield from _sorting(count)
        partial_sums = count // 10 + min(count, call["num_weights"])
        yield partial_sums * gradient.size(-1) * max(gradient.itemsize, 4)


@takes(Temporaries.ALWAYS, "sort")
def _sort(call: OpCall) -> Sizes:
    if call["self"].dim() and call["self"].size(call["dim"]) > _LONGEST_IN_PLACE:
        yield from _sorting(call["self"].numel(), call["self"].itemsize)


@takes(Temporaries.ALWAYS, "median", "nanmedian")
def _median(call: OpCall) -> Sizes:
    if call.get("dim") is None:
        yield from _sorted_copy(call["self"], call["self"].numel())


@takes(Temporaries.ALWAYS, "_unique", "_unique2")
def _unique(call: OpCall) -> Sizes:
    source = call["self"]
    if call["return_inverse"]:
        yield from _sorted_copy(source, source.numel())
    else:
        yield from [source.nbytes] * 2  # the sorted values, and the second buffer
