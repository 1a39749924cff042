"""Counts the weights that a script keeps off the card, since a verdict then holds only for that slower way to run."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from vgpu import _patching

_sizes: dict[tuple[int, str], int] = {}  # by the owner's id and the weight's name there


def total() -> int:
    return sum(_sizes.values())


def note_trained_on_the_cpu(optimizer: torch.optim.Optimizer) -> None:
    """As under FSDP's offload."""
    parameters = (getattr(each, "_local_tensor", each) for group in optimizer.param_groups for each in group["params"])
    _sizes[id(optimizer), ""] = sum(each.nbytes for each in parameters if each.is_cpu and each.layout == torch.strided)


def _note(module: torch.nn.Module, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    for path, weight in weights:
        owner, _, name = path.rpartition(".")
        _sizes[id(module.get_submodule(owner)), name] = weight.numel() * weight.element_size()


def _init_hook(original: Any, hook: Any, module: torch.nn.Module) -> Any:
    if getattr(hook, "offload", True):
        _note(module, module.named_parameters(recurse=getattr(hook, "place_submodules", True)))
    return original(hook, module)


def _watch_accelerate(hooks: ModuleType) -> None:
    """`device_map` and diffusers both offload through accelerate's hooks."""
    for kind in ("AlignDevicesHook", "CpuOffload"):
        _patching.wrap(_patching.original(hooks, kind), "init_hook", _init_hook, "fit counts offloaded weights")


def install() -> None:
    _patching.on_import("accelerate.hooks", _watch_accelerate)
