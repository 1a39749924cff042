"""This process's cards: which are visible, their ledgers, and the one pool that holds their bytes."""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from vgpu import _machine, _runs
from vgpu.bridge._library import library
from vram import VirtualVRAM
from vram._ledger._ledger_handles import Ledger

machine = _machine.inherited()
profile = machine.profile  # read it anew for each decision, so that `vgpu fit` sees what depends on the card

# The ledgers do the refusing, so the pool is larger than they are.
_room = 1 << 45 if machine.unlimited else machine.gpus * profile.memory + (1 << 30)
vram = VirtualVRAM(_room, ram=machine.ram, spill_dir=machine.spill_dir)
# So that a kernel's overrun does not land in the next tensor. Larger blocks are better off filling whole frames, and
# are padded only once a CUDA extension is loaded.
vram._handle.pad_blocks(1 << 20)
ledgers = [Ledger(profile.memory, profile.context, i, unlimited=machine.unlimited) for i in range(machine.gpus)]
for _index, _ledger in enumerate(ledgers):
    library().vgpu_bind(_index, vram._handle.address)
    library().vgpu_set_ledger(_index, _ledger.address)

visible: list[int] = []  # the machine's number for each device index, once the cards have been counted


Choice = Literal["attention", "refusal", "temporaries", "Triton", "workspace"]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def compare(choice: Choice, ask: Callable[[], Any]) -> Any:
    """`vgpu fit` replaces this, to learn what other cards would answer."""
    return ask()


def compared(choice: Choice) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """For a function whose answer may depend on `profile`, and that can be called again with no side effect."""

    def mark(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def marked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            answer: _Result = compare(choice, functools.partial(function, *args, **kwargs))
            return answer

        return marked

    return mark


def has_tf32() -> bool:
    """Whether cuBLAS and cuDNN may round float32 to TF32, where torch's flags allow it."""
    return profile.capability >= (8, 0) and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() != "0"


def uuids() -> list[str]:
    return [machine.uuid(number) for number in range(machine.gpus)]


def fix_visible() -> list[int]:
    """As the driver does, read CUDA_VISIBLE_DEVICES once, up to its first entry that names no card."""
    named = torch.cuda._parse_visible_devices()
    if named and isinstance(named[0], str):
        named = torch.cuda._transform_uuid_to_ordinals([str(name) for name in named], uuids())
    numbers = [int(number) for number in named]
    visible[:] = numbers[: next((i for i, number in enumerate(numbers) if number >= machine.gpus), None)]
    return visible


def share() -> None:
    """With the run's other processes, once the cards have been counted."""
    for ledger, number in zip(ledgers, visible, strict=False):
        ledger.share(_runs.lock_file(), _runs.card_key(machine, number))
