"""Makes optimizers default to updating one parameter at a time, as they do on the CPU.

Torch prefers its foreach path on any accelerator. With no kernel launches to save, that path only costs:
it holds an extra copy of all parameters, and reads the whole state once for each step of the formula, from
disk if the state has spilled. The values are the same, and `foreach=True` and `fused=True` still work.
"""

import importlib

from vgpu import _patching
from vgpu._backend import pools


def install() -> None:
    _patching.wrap(
        importlib.import_module("torch.optim.optimizer"),
        "_get_foreach_kernels_supported_devices",
        lambda original: [name for name in original() if name != pools.NAME],
        "optimizers update one parameter at a time by default, as on the CPU",
    )
