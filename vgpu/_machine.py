"""The virtual machine's cards, and how a process and its children come to have them. Never imports torch."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from vgpu._cards import DEFAULT_CARD, Card, find_card
from vgpu._site import sitecustomize
from vram import _host
from vram._sizes import parse_size

MAX_GPUS = 16  # kMaxDevices in the bridge
_MAX_MEMORY = 1 << 42


class Machine(NamedTuple):
    card: str = DEFAULT_CARD
    gpus: int = 1
    memory: int | None = None  # of each card, if not the profile's
    ram: int | None = None
    spill_dir: str | None = None

    @property
    def profile(self) -> Card:
        card = find_card(self.card)
        if self.memory is None:
            return card
        return card._replace(key=f"{self.card} with {self.memory / 2**30:.4g} GiB", memory=self.memory)

    def changed(
        self,
        card: str | None = None,
        gpus: int | None = None,
        memory: int | str | None = None,
        ram: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> "Machine":
        if gpus is not None and (isinstance(gpus, bool) or not isinstance(gpus, int)):
            raise TypeError(f"gpus must be an integer, not {type(gpus).__name__}")
        if gpus is not None and not 1 <= gpus <= MAX_GPUS:
            raise ValueError(f"gpus must be from 1 to {MAX_GPUS}, not {gpus}")
        if memory is not None and parse_size(memory, "memory") > _MAX_MEMORY:
            raise ValueError(f"memory must be at most 4 TiB for each card, not {memory}")
        return Machine(
            self.card if card is None else find_card(card).key,
            gpus or self.gpus,
            self.memory if memory is None else parse_size(memory, "memory"),
            self.ram if ram is None else parse_size(ram, "ram"),
            self.spill_dir if spill_dir is None else str(_host.spill_folder(spill_dir)),
        )


installed: Machine | None = None  # set when torch is imported with cards


def inherited() -> Machine:
    return Machine(**json.loads(os.environ.get(sitecustomize.VARIABLE, "{}")))


def bequeath(machine: Machine) -> None:
    """Give the cards to every Python process that starts with this one's environment."""
    os.environ[sitecustomize.VARIABLE] = json.dumps(machine._asdict())
    folder = str(Path(sitecustomize.__file__).parent)
    others = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(path for path in others if path != folder)])


def as_cuda(
    card: str | None = None,
    gpus: int | None = None,
    *,
    memory: int | str | None = None,
    ram: int | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Give this process and its children virtual CUDA cards. Call it before torch is imported.

    By default there is one A100 of 80 GB. `memory` changes each card's size. `ram` is the most that the cards keep in
    host memory, and the rest goes to `spill_dir`. What is left out stays as `vgpu run` or an earlier call set it.
    """
    machine = (installed or inherited()).changed(card, gpus, memory, ram, spill_dir)
    if installed is not None:
        if machine != installed:
            raise RuntimeError(
                f"torch is already imported with {installed.gpus} {installed.card} card(s), and their settings cannot "
                "change: restart Python (in a notebook, the kernel) and call as_cuda() before importing torch"
            )
        return
    if "torch._C" in sys.modules:
        raise RuntimeError(
            "vgpu.as_cuda() came too late: torch is already imported. Call it before importing torch or any library "
            "that does (in a notebook, restart the kernel first), or start the program with `vgpu run`."
        )
    from vgpu.bridge._build import find_or_build

    find_or_build()
    bequeath(machine)
    sitecustomize.watch_for_torch()
