"""While the cards' data is partly on disk, Adam and AdamW update one parameter at a time.

Their foreach path, the default on a card, goes over the whole state once for each step of the formula. The same code
on one parameter at a time gives the same values and reads the state once. The ledger still gets that path's peak.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from vgpu import _patching
from vgpu._backend import pools


def _step(foreach_step: Callable[..., None], *lists: list[torch.Tensor], **options: Any) -> None:
    parameters = lists[0]
    is_plain = not (torch.compiler.is_compiling() or options["capturable"] or options["has_complex"])
    if not (is_plain and parameters and _is_worthwhile(parameters)):
        return foreach_step(*lists, **options)
    _book_temporaries(lists)
    for index in range(len(parameters)):
        foreach_step(*(tensors[index : index + 1] for tensors in lists), **options)


def _is_worthwhile(parameters: list[torch.Tensor]) -> bool:
    """And safe: for a parameter that is listed twice, the order of the formula's steps matters."""
    first = getattr(parameters[0], "_local_tensor", parameters[0])  # of a DTensor
    return pools.is_spilling(first) and len(set(map(id, parameters))) == len(parameters)


def _book_temporaries(lists: Any) -> None:
    """A copy of each group's parameters, which lives until the next one is made. Their bytes are never used."""
    copies: list[torch.Tensor] = []
    for (parameters, *_), _ in torch.optim.Optimizer._group_tensors_by_device_and_dtype(list(lists)).values():
        copies[:] = [torch.empty_like(parameter) for parameter in parameters if parameter is not None]


def install() -> None:
    why = "one parameter at a time reads spilled state only once"
    _patching.wrap(importlib.import_module("torch.optim.adam"), "_multi_tensor_adam", _step, why)
