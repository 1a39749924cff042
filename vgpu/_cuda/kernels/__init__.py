"""Python kernels for the ops that only CUDA has, or that it does differently.

The bridge calls one as it would the CPU's kernel: on CPU aliases of the operands, below autograd, with temporaries
that the card's ledger never sees.
"""

from typing import Any

import torch

from vgpu._cuda import native_functions
from vgpu._cuda.kernels import (  # noqa: F401 (each adds its kernels to the table)
    attention_ops,
    cells,
    linalg,
    norms,
    on_device,
    optimizers,
    packed_attention,
    products,
    sampling,
    sums,
)
from vgpu._cuda.kernels.table import KERNELS, Kernel

KEY = "PrivateUse3"  # kStandInKeys in the bridge

_library: Any = torch._C._dispatch_library("IMPL", "aten", KEY)


def install() -> dict[str, Kernel]:
    present = {op: entry for op, entry in KERNELS.items() if op in native_functions.kernels()}  # in this torch
    for op, entry in present.items():
        _library.impl(op, KEY, entry.function, False)
    return present
