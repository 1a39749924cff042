"""Lets Hugging Face's `kernels` package accept the device.

transformers calls it from `from_pretrained` and `model.train()`, and it raises for a device type that is not
on its list. Once accepted, the device has no native kernels there, so layers keep their torch code.
Setting USE_HUB_KERNELS=0 is no cure: it makes `train()` raise for a model that was loaded earlier.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from vgpu import _patching
from vgpu._backend import pools


def adapt(kernels: ModuleType) -> None:
    module = sys.modules.get(getattr(getattr(kernels, "kernelize", None), "__module__", ""))
    if hasattr(module, "_validate_device_type"):  # else it is another package of that name, or has no such list
        _patching.wrap(module, "_validate_device_type", _validate, "it raises for a device type that it does not list")


def _validate(original: Callable[[str], None], name: str) -> None:
    if name != pools.NAME:
        original(name)
