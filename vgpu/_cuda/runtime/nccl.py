"""`torch.cuda.nccl`: collectives among the cards of one process."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

_Tensors = Sequence["torch.Tensor"]


def _check_group(inputs: _Tensors, outputs: _Tensors = ()) -> None:
    if len({tensor.device for tensor in inputs}) != len(inputs):
        raise RuntimeError("inputs must be on unique devices")
    for tensor in (*inputs, *outputs):
        if not tensor.is_cuda or tensor.is_sparse:
            raise RuntimeError("input and output elements have to be cuda dense Tensors")
        if tensor.dtype != inputs[0].dtype:
            raise RuntimeError("all inputs and outputs must be of the same Tensor dtype")
        if not tensor.is_contiguous():
            raise RuntimeError("all inputs and outputs have to be contiguous")
        if tensor.numel() != inputs[0].numel():
            raise RuntimeError("all inputs must have the same number of elements")


def _spread(source: "torch.Tensor", targets: _Tensors) -> None:
    for target in targets:
        target.detach().view(-1).copy_(source.detach().view(-1))


def _combine(inputs: _Tensors, outputs: _Tensors, op: int, *_: object) -> None:
    _check_group(inputs, outputs)
    combine = (torch.add, torch.mul, torch.maximum, torch.minimum)[op]
    _spread(functools.reduce(combine, (tensor.view(-1).to(outputs[0].device) for tensor in inputs)), outputs)


def _copy_from_root(inputs: _Tensors, root: int, *_: object) -> None:
    _check_group(inputs)
    _spread(inputs[root], inputs)


NAMES: dict[str, Any] = {
    "_nccl_reduce": lambda inputs, output, root, op, *_: _combine(inputs, [output], op),
    "_nccl_all_reduce": _combine,
    "_nccl_broadcast": _copy_from_root,
    "_nccl_version": lambda: 2 << 32 | 30 << 16 | 7,
    "_nccl_version_suffix": lambda: b"",
}
