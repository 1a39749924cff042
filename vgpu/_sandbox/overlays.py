"""For root: a private copy-on-write view of every file system, from the kernel's overlayfs."""

import contextlib
import os
import stat
from pathlib import Path

from vgpu._sandbox import linux, mounts
from vgpu._sandbox.layers import Layer
from vgpu._sandbox.linux import Unavailable, is_inside

# With redirect_dir a folder can be renamed, with metacopy a file is not copied for that, and with volatile the end of
# the run does not wait for the disk. Kernels before 5.10 lack the last.
_FEATURES = ("redirect_dir=on,metacopy=on,volatile", "redirect_dir=on")
_DETACH = 2


def enter_namespaces() -> None:
    """The next child is the first process of a new PID namespace. When it ends, the kernel kills all the others."""
    try:
        linux.call("unshare", mounts.NEW_MOUNTS | mounts.NEW_PIDS)
        mounts.make_private()
    except OSError as error:
        raise Unavailable(f"no mount namespace ({error.strerror})") from None


def enter_view(private: Path, writable: list[str]) -> list[Layer]:
    """Call it in that first process. The view's changes go under `private`, but those to `writable` are real."""
    working_folder, outer_pid = os.getcwd(), os.readlink("/proc/self")
    root = private / "root"
    root.mkdir()
    try:
        layers = _mount_all(str(root), private, working_folder)
        mounts.mount("proc", f"{root}/proc", "proc")
        for device in Path("/dev").rglob("*"):  # a read-only mount does not stop writes to a disk's device
            if not device.is_symlink() and device.is_block_device():
                mounts.bind(os.devnull, f"{root}{device}")
        for folder in writable:
            mounts.bind(folder, f"{root}{folder}", recursive=True)
        mounts.mount("tmpfs", f"{root}{private}", "tmpfs", mounts.READ_ONLY)
        os.chdir(root)
        linux.system_call("pivot_root", b".", b".")
        linux.call("umount2", b".", _DETACH)
        mounts.close_ways_out(working_folder)
    except OSError as error:
        raise Unavailable(f"no overlays ({error.strerror})") from None
    # Programs name files and sockets after their PIDs, so two runs must not both count from 1.
    with contextlib.suppress(OSError):
        Path("/proc/sys/kernel/ns_last_pid").write_text(outer_pid)
    return layers


def _mount_all(root: str, private: Path, working_folder: str) -> list[Layer]:
    layers, found = [], [mount for mount in mounts.visible() if not is_inside(mount.point, "/proc")]
    needed = {"/", max((mount.point for mount in found if is_inside(working_folder, mount.point)), key=len, default="")}
    for number, mount in enumerate(found):
        is_kernels = is_inside(mount.point, "/sys") or (is_inside(mount.point, "/dev") and mount.kind != "tmpfs")
        if not (is_kernels or mount.point == "/dev" or "ro" in mount.options) and os.path.isdir(mount.point):
            try:
                layers.append(_overlay(mount.point, root + mount.point, private / str(number)))
                continue
            except OSError:
                if mount.point in needed:
                    raise
        mounts.bind(mount.point, root + mount.point)
        mounts.make_read_only(root + mount.point, mount.options)
    return layers


def _overlay(lower: str, target: str, folder: Path) -> Layer:
    upper, work, status = folder / "upper", folder / "work", os.stat(lower)
    for each in (folder, upper, work):
        each.mkdir()
    os.chown(upper, status.st_uid, status.st_gid)  # the view's top folder looks as this one does
    os.chmod(upper, stat.S_IMODE(status.st_mode))
    # By descriptors, since commas and colons in a path would be read as separators.
    named = {"lowerdir": Path(lower), "upperdir": upper, "workdir": work}
    folders = ",".join(f"{name}=/proc/self/fd/{os.open(path, os.O_PATH)}" for name, path in named.items())
    try:
        mounts.mount("overlay", target, "overlay", options=f"{folders},{_FEATURES[0]}")
    except OSError:
        mounts.mount("overlay", target, "overlay", options=f"{folders},{_FEATURES[1]}")
    return Layer(lower, str(upper))
