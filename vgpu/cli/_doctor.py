"""Build the bridge to torch if need be, and check that the device works.

The bridge is compiled once for each torch, by a C++20 compiler (CXX names
one), and kept in ~/.cache/vgpu.

examples:
  vgpu doctor
  vgpu doctor --bridge-name
  vgpu doctor --patches

exit status:
  0  all is well
  1  the bridge could not be built, a check failed, or a patch does not fit
"""

import argparse
import platform
import shutil
import sys

from vgpu import VGPUDevice
from vgpu.bridge import _build
from vram import VirtualVRAM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prebuild",
        action="store_true",
        help="build into the installed package rather than the cache, for an image whose users have no compiler",
    )
    parser.add_argument("--bridge-name", action="store_true", help="only print the bridge's file name, as a cache key")
    parser.add_argument(
        "--patches", action="store_true", help="only list what vgpu changes in torch and other libraries"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.bridge_name:
        print(_build.library_name(_build.find_torch()))
        return 0
    if arguments.patches:
        from vgpu.cli import _patch_list

        return _patch_list.show_all()
    _say("python", f"{platform.python_version()} ({sys.executable})")
    torch = _build.find_torch()
    _say("torch", f"{torch.version} ({torch.folder})")
    _say("bridge", _build.find_or_build(_build.PREBUILT if arguments.prebuild else None))
    defaults = VirtualVRAM()
    _say("default pool", f"{defaults.size / 2**30:.0f} GiB, at most {defaults.ram / 2**30:.1f} GiB of it in RAM")
    _say("spill folder", defaults.spill_dir)
    if defaults.spill_dir.is_dir():
        _say("free there", f"{shutil.disk_usage(defaults.spill_dir).free / 2**30:.1f} GiB")
    healthy = True
    for name, ram in (("in RAM", None), ("from disk", "256KiB")):
        fault = _fault(VirtualVRAM(ram=ram), must_spill=ram is not None)
        _say(name, f"FAILED: {fault}" if fault else "ok: values and gradients are the CPU's")
        healthy &= fault is None
    return 0 if healthy else 1


def _say(name: str, value: object) -> None:
    print(f"{name:14}{value}", flush=True)


def _fault(vram: VirtualVRAM, must_spill: bool) -> str | None:
    import torch

    device, start, results = VGPUDevice(vram).device(), torch.randn(256, 256), []
    try:
        for weight in (start.clone().requires_grad_(), start.to(device).requires_grad_()):
            loss = (weight @ weight).tanh().sum()
            results.append([loss.cpu(), torch.autograd.grad(loss, weight)[0].cpu()])
    except RuntimeError as error:
        return str(error)
    if not all(map(torch.equal, *results)):
        return "the results differ from the CPU's"
    if must_spill and not vram.stats()["bytes_read"]:
        return "nothing was read back from disk"
    return None
