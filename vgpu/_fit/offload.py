"""Counts the weights that a script keeps off the card, since a verdict then holds only for that slower way to run."""

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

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


def _watch_accelerate(hooks: ModuleType) -> None:
    """Its hooks are behind `device_map`, and diffusers' offloading."""

    def watch(kind: Any) -> None:
        attach = kind.init_hook

        @functools.wraps(attach)
        def init_hook(hook: Any, module: torch.nn.Module) -> Any:
            if getattr(hook, "offload", True):
                _note(module, module.named_parameters(recurse=getattr(hook, "place_submodules", True)))
            return attach(hook, module)

        kind.init_hook = init_hook

    watch(hooks.AlignDevicesHook)
    watch(hooks.CpuOffload)


def install() -> None:
    register_post_import_hook(_watch_accelerate, "accelerate.hooks")
