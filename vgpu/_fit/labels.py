"""Notes what blocks are for, at the moments when that can be seen."""

import ctypes
from collections import defaultdict
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves

from vgpu._cuda import cards
from vgpu.bridge._library import library

by_card: defaultdict[int, list[tuple[int, int, str]]] = defaultdict(list)
without_gradients: set[int] = set()  # so far, by the parameter's id
_with_gradients: set[int] = set()


def _label(values: Any, kind: str) -> None:
    with torch._C.DisableTorchFunction():
        for value in tree_leaves(values):
            tensor = getattr(value, "_local_tensor", value)  # a DTensor's shard
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and torch._C._has_storage(tensor):
                address, index = library().vgpu_ledger_address(tensor.untyped_storage()._cdata), tensor.get_device()
                if address:
                    by_card[index].append((cards.ledgers[index].events_recorded, address, kind))


def label_inputs(optimizer: torch.optim.Optimizer) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    _label([parameter.grad for parameter in parameters], "gradients")
    _label(parameters, "parameters")
    _with_gradients.update(id(parameter) for parameter in parameters if parameter.grad is not None)
    without_gradients.update(id(parameter) for parameter in parameters if parameter.requires_grad)
    without_gradients.difference_update(_with_gradients)


def label_state(optimizer: torch.optim.Optimizer) -> None:
    _label(list(optimizer.state.values()), "optimizer_state")


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator,misc]
def _label_workspace(index: int) -> None:
    by_card[index].append((cards.ledgers[index].events_recorded, 0, "workspaces"))


def install() -> None:
    library().vgpu_watch_blas_workspaces(_label_workspace)
    register_module_parameter_registration_hook(lambda module, name, parameter: _label(parameter, "parameters"))
