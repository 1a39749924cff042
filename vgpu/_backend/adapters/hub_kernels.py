"""Lets Hugging Face's `kernels` package accept the device.

transformers calls it from `from_pretrained` and `model.train()`, and it raises for a device type that is not
on its list. Once accepted, the device has no native kernels there, so layers keep their torch code.
Setting USE_HUB_KERNELS=0 is no cure: it makes `train()` raise for a model that was loaded earlier.
"""

import sys
from types import ModuleType

from vgpu._backend import pools


def adapt(kernels: ModuleType) -> None:
    module = sys.modules.get(getattr(getattr(kernels, "kernelize", None), "__module__", ""))
    validate = getattr(module, "_validate_device_type", None)
    if validate is not None:  # else it is another package of that name, or a version with no such list
        vars(module)["_validate_device_type"] = lambda name: None if name == pools.NAME else validate(name)
