"""Makes transformers' `Trainer` agree with accelerate on the device.

accelerate moves the model to torch's accelerator. `TrainingArguments` does not know this one, and would leave
the batches on the CPU.
"""

from types import ModuleType
from typing import Any

from vgpu import _patching
from vgpu._backend import pools


def adapt(training_args: ModuleType) -> None:
    arguments = _patching.original(training_args, "TrainingArguments")
    own_choice = _patching.original(_patching.original(arguments, "device"), "fget")

    def device(self: Any) -> Any:
        chosen = own_choice(self)  # also makes `distributed_state`
        accelerates = getattr(self.distributed_state, "device", chosen)
        return accelerates if accelerates.type == pools.NAME else chosen

    why = "Trainer would leave its batches on the CPU"
    _patching.replace(arguments, "device", property(device, doc=own_choice.__doc__), why)
