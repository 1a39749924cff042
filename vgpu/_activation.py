"""How a process and its children come to have the cards. Never imports torch."""

import os
import sys
from pathlib import Path

from vgpu import _command_line, _machine, _runs
from vgpu._machine import Machine
from vgpu._site import sitecustomize


def _put_first(variable: str, folder: Path, default: str = "") -> None:
    others = paths.split(os.pathsep) if (paths := os.environ.get(variable) or default) else []
    os.environ[variable] = os.pathsep.join([str(folder), *(path for path in others if path != str(folder))])


def export_to_children(machine: Machine, *, is_new_run: bool = True) -> None:
    """Give the cards to every process that starts with this one's environment."""
    if is_new_run or _runs.VARIABLE not in os.environ:
        os.environ.update(_runs.environment_of_new())
    os.environ.update(_machine.environment(machine))
    os.environ["VGPU_PYTHON"] = sys.executable  # for nvidia-smi and nvcc
    _put_first("PYTHONPATH", Path(sitecustomize.__file__).parent)
    _put_first("PATH", _command_line.COMMANDS, os.defpath)


def as_cuda(
    card: str | None = None,
    gpus: int | None = None,
    *,
    memory: int | str | None = None,
    ram: int | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    compile: str | None = None,
    flash_attn: bool | None = None,
    race_check: bool | None = None,
    kernel_check: bool | None = None,
) -> None:
    """Give this process and its children virtual CUDA cards. Call it before torch is imported.

    By default there is one A100 of 80 GB. `memory` changes each card's size. `ram` is the most that the cards keep in
    host memory, and the rest goes to `spill_dir`. With `compile="inductor"`, torch.compile generates and runs Triton
    kernels. With `flash_attn=False`, vgpu does not supply that package, and with `race_check=False` it gives no
    RaceWarning between streams. With `kernel_check=False`, CUDA extensions are built for speed, without their checks.
    What is left out stays as `vgpu run` or an earlier call set it.
    """
    installed = _machine.installed
    earlier = installed or _machine.inherited()
    machine = earlier.changed(card, gpus, memory, ram, spill_dir, compile, flash_attn, race_check, kernel_check)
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
    from vgpu._nvml import library as nvml
    from vgpu.bridge._build import find_or_build

    find_or_build()
    export_to_children(machine, is_new_run=False)  # a spawned child makes its parent's call again
    nvml.install()
    sitecustomize.watch_for_torch()


def is_virtual() -> bool:
    """Whether this process's CUDA cards are virtual, or will be once torch is imported. It does not import torch."""
    if _machine.installed is not None or "torch._C" in sys.modules:
        return _machine.installed is not None
    return _machine.VARIABLE in os.environ and sitecustomize.is_watching()
