"""Copies between the cards of one process, which `nn.DataParallel` is built on."""

from collections.abc import Sequence
from typing import Any

import torch

_Tensors = Sequence["torch.Tensor"]


def _broadcast(tensor: "torch.Tensor", devices: Sequence[int]) -> _Tensors:
    return [tensor.to(torch.device("cuda", index)) for index in devices]


def _broadcast_coalesced(tensors: _Tensors, devices: Sequence[int], buffer_size: int) -> list[_Tensors]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(torch.device("cuda", index)) for tensor in tensors] for index in devices]


def _scatter(
    tensor: "torch.Tensor", devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> _Tensors:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to")
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError(
            "Expected devices and chunk_sizes to be of same length, but got "
            f"len(devices) = {len(devices)} and len(chunk_sizes) = {len(sizes)}"
        )
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    return [chunk.to(torch.device("cuda", index)) for chunk, index in zip(chunks, devices, strict=False)]


def _fill(targets: _Tensors, sources: _Tensors) -> _Tensors:
    for position, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if not target.is_cuda:
            raise RuntimeError(
                f"Expected all output tensors to be CUDA tensors, but output tensor at index {position} has device "
                f"'{target.device}'"
            )
        if target.shape != source.shape:
            raise RuntimeError(f"Output tensor at index {position} has incorrect shape: {list(target.shape)}")
        target.copy_(source)
    return targets


def _gather_out(tensors: _Tensors, out: "torch.Tensor", dim: int) -> "torch.Tensor":
    for position, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {position} has device "
                f"'{tensor.device}'"
            )
    parts = out.split_with_sizes([tensor.size(dim) for tensor in tensors], dim)
    for position, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
        if part.shape != tensor.shape:
            raise RuntimeError(
                f"Input tensor at index {position} has invalid shape {list(tensor.shape)}, but expected "
                f"{list(part.shape)}"
            )
        part.copy_(tensor)
    return out


def _gather(tensors: _Tensors, dim: int, destination: int | None) -> "torch.Tensor":
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    device = "cpu" if destination == -1 else "cuda" if destination is None else f"cuda:{destination}"
    return _gather_out(tensors, tensors[0].new_empty(shape, device=device), dim)


NAMES: dict[str, Any] = {
    "_broadcast": _broadcast,
    "_broadcast_out": lambda tensor, out: _fill(out, [tensor] * len(out)),
    "_broadcast_coalesced": _broadcast_coalesced,
    "_scatter": _scatter,
    "_scatter_out": lambda tensor, out, dim, streams: _fill(out, tensor.split([t.size(dim) for t in out], dim)),
    "_gather": _gather,
    "_gather_out": _gather_out,
}
