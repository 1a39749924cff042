"""The virtual machine's cards, as a process finds them described in its environment. Never imports torch."""

import json
import os
import uuid
from typing import NamedTuple

from vgpu._cards import DEFAULT_CARD, Card, find_card
from vram._base import _host
from vram._base._sizes import parse_size, parse_typed_size

VARIABLE = "VGPU_MACHINE"
MAX_GPUS = 16  # kMaxDevices in the bridge
_MAX_MEMORY = 1 << 42
COMPILE_MODES = ("eager", "inductor")


class Machine(NamedTuple):
    card: str = DEFAULT_CARD
    gpus: int = 1
    memory: int | None = None  # of each card, if not the profile's
    ram: int | None = None
    spill_dir: str | None = None
    unlimited: bool = False  # a full card notes its first failure and goes on, so that a job shows its whole peak
    compile: str | None = None  # how torch.compile runs a card's graphs. By default Inductor is used only under `fit`.
    flash_attn: bool = True  # whether to supply the flash_attn package
    race_check: bool = True
    kernel_check: bool = True  # whether CUDA extensions are built with their checks

    @property
    def profile(self) -> Card:
        card = find_card(self.card)
        if self.memory is None:
            return card
        return card._replace(key=f"{self.card} with {self.memory / 2**30:.4g} GiB", memory=self.memory)

    def uuid(self, number: int) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'vgpu {self.card} {number}')}"

    def changed(
        self,
        card: str | None = None,
        gpus: int | None = None,
        memory: int | str | None = None,
        ram: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        compile: str | None = None,
        flash_attn: bool | None = None,
        race_check: bool | None = None,
        kernel_check: bool | None = None,
    ) -> "Machine":
        if compile is not None and compile not in COMPILE_MODES:
            raise ValueError(f"compile must be 'eager' or 'inductor', not {compile!r}")
        for name, switch in (("flash_attn", flash_attn), ("race_check", race_check), ("kernel_check", kernel_check)):
            if switch is not None and not isinstance(switch, bool):
                raise TypeError(f"{name} must be True or False, not {switch!r}")
        if gpus is not None and (isinstance(gpus, bool) or not isinstance(gpus, int)):
            raise TypeError(f"gpus must be an integer, not {type(gpus).__name__}")
        if gpus is not None and not 1 <= gpus <= MAX_GPUS:
            raise ValueError(f"gpus must be from 1 to {MAX_GPUS}, not {gpus}")
        # Even from Python, a bare 24 is a slip here: no tensor fits on so small a card.
        typed = str(memory) if type(memory) is int and memory > 0 else memory
        if memory is not None and parse_typed_size(typed, "memory") > _MAX_MEMORY:
            raise ValueError(f"memory must be at most 4 TiB for each card, not {memory}")
        return Machine(
            self.card if card is None else find_card(card).key,
            gpus or self.gpus,
            self.memory if memory is None else parse_size(memory, "memory"),
            self.ram if ram is None else parse_typed_size(ram, "ram", warn_only=True),
            self.spill_dir if spill_dir is None else str(_host.spill_folder(spill_dir)),
            self.unlimited,
            compile or self.compile,
            self.flash_attn if flash_attn is None else flash_attn,
            self.race_check if race_check is None else race_check,
            self.kernel_check if kernel_check is None else kernel_check,
        )


installed: Machine | None = None  # set when torch is imported with cards


def environment(machine: Machine) -> dict[str, str]:
    return {VARIABLE: json.dumps(machine._asdict())}


def inherited() -> Machine:
    return Machine(**json.loads(os.environ.get(VARIABLE, "{}")))
