"""Runs a command as some machines would: `python restricted.py RESTRICTION,... SCRATCH COMMAND...`.

A restriction is "user", for one who is not root, or a system call to deny. Default Docker denies unshare and mount.
"""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
CALLS = {"ptrace": 101, "mount": 165, "unshare": 272, "landlock": 444}  # on x86-64

libc = ctypes.CDLL(None)


def become_nobody(scratch, needed):
    """Python may lie under root's home. In a private mount namespace, an overlay opens such folders to others."""
    assert libc.unshare(0x20000) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    closed = {folder for path in needed for folder in path.resolve().parents if not folder.stat().st_mode & 1}
    for number, folder in enumerate(sorted(closed)):
        layers = scratch / str(number)
        layers.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "none", layers], check=True)
        (layers / "upper").mkdir(0o755), (layers / "work").mkdir()
        options = f"lowerdir={folder},upperdir={layers}/upper,workdir={layers}/work"
        subprocess.run(["mount", "-t", "overlay", "none", "-o", options, folder], check=True)
    os.setgroups([]), os.setgid(NOBODY), os.setuid(NOBODY)


def deny(names):
    program = [(0x20, 0, 0, 0)]  # load the call's number
    for name in names:
        program += [(0x15, 0, 1, CALLS[name]), (0x06, 0, 0, 0x50001)]  # if it is this one, return EPERM
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    restrictions, scratch, *command = sys.argv[1:]
    names = set(filter(None, restrictions.split(",")))
    if "user" in names and os.geteuid() == 0:
        become_nobody(Path(scratch), [Path(sys.executable), Path(__file__), Path(os.environ["VGPU_CACHE_DIR"])])
    deny(names - {"user"})
    os.execv(command[0], command)
