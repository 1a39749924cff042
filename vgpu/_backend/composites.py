"""Ops that the device builds from other ops, in Python, where torch's own composite does not suit it."""

import torch

from vgpu._backend import rnn

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name, kernel in rnn.kernels().items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference mode skips the first
            _library.impl(name, kernel, key)
    _library.impl("_lazy_clone", torch.clone, "PrivateUse1")  # copy-on-write would bypass the pager
