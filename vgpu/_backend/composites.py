"""Ops that the device builds from other ops, in Python, where torch's own composite does not suit it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

_library = torch.library.Library("aten", "IMPL")


def install(backend: str, kernels: Mapping[str, Callable[..., Any]]) -> None:
    for name, kernel in kernels.items():
        for key in (f"Autograd{backend}", backend):  # inference mode skips the first
            _library.impl(name, kernel, key)
    _library.impl("_lazy_clone", torch.clone, backend)  # copy-on-write would bypass the pager
