"""Makes transformers' `Trainer` agree with accelerate on the device.

accelerate moves the model to torch's accelerator. `TrainingArguments` does not know this one, and would leave
the batches on the CPU.
"""

from types import ModuleType
from typing import Any

from vgpu._backend import pools


def adapt(training_args: ModuleType) -> None:
    arguments = training_args.TrainingArguments
    own_choice = arguments.device.fget

    def device(self: Any) -> Any:
        chosen = own_choice(self)  # also makes `distributed_state`
        accelerates = getattr(self.distributed_state, "device", chosen)
        return accelerates if accelerates.type == pools.NAME else chosen

    arguments.device = property(device, doc=own_choice.__doc__)
