"""Makes `torch.compile` predict the memory format that convolutions really return here: the CPU's.

For an outside device it would predict contiguous results, drop the copies that follow channels-last ones, and
so compute wrong gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from vgpu import _patching
from vgpu._backend import pools


def _as_on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The tensors are fake ones, so moving them copies nothing.
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.cpu() if t.device.type == pools.NAME else t, (args, kwargs))
    return original(*args, **kwargs)


def install() -> None:
    for name in ("_select_conv_backend", "_conv_determine_backend_memory_format"):
        _patching.wrap(torch._C, name, _as_on_cpu, "torch.compile predicts the layout that convolutions really return")
