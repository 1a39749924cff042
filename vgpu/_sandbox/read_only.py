"""For any user: two ways to have the kernel refuse every write outside some folders."""

import contextlib
import os
import stat
import struct
from pathlib import Path

from vgpu._sandbox import linux, mounts
from vgpu._sandbox.linux import Unavailable, is_inside

# Landlock's rights. The third is all of those that make or remove an entry of a folder.
_WRITE_FILE, _REFER, _CHANGE_ENTRIES, _TRUNCATE = 1 << 1, 1 << 13, 0b1_1111_1111 << 4, 1 << 14
_PATH_BENEATH, _ASK_VERSION = 1, 1


def by_landlock(writable: list[str]) -> bool:
    """Returns whether truncating is refused too, as from Linux 6.2. Modes, owners and times never are."""
    try:
        version = linux.system_call("landlock_create_ruleset", None, 0, _ASK_VERSION)
        contents = _WRITE_FILE | _TRUNCATE * (version >= 3)
        everything = contents | _CHANGE_ENTRIES | _REFER * (version >= 2)
        rules = linux.system_call("landlock_create_ruleset", struct.pack("Q", everything), 8, 0)
        devices = [str(path) for path in Path("/dev").iterdir() if not path.is_symlink() and path.is_char_device()]
        for path in [*devices, "/dev/pts", "/proc", *writable]:
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_PATH)
                rights = everything if stat.S_ISDIR(os.fstat(descriptor).st_mode) else contents
                linux.system_call("landlock_add_rule", rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
                os.close(descriptor)
        linux.forbid_new_privileges()
        linux.system_call("landlock_restrict_self", rules, 0)
    except OSError as error:
        raise Unavailable(f"no Landlock ({error.strerror})") from None
    return version >= 3


def by_user_namespace(writable: list[str]) -> bool:
    """Makes every mount read-only. Returns True, as `by_landlock` does when it refuses truncating."""
    user, group, working_folder = os.geteuid(), os.getegid(), os.getcwd()
    try:
        linux.call("unshare", mounts.NEW_USERS | mounts.NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        mounts.make_private()
        for path in writable:
            mounts.bind(path, path, recursive=True)
        for mount in mounts.visible():
            if not any(is_inside(mount.point, path) for path in ["/proc", *writable]):
                mounts.make_read_only(mount.point, mount.options)
        mounts.close_ways_out(working_folder)
    except OSError as error:
        raise Unavailable(f"no user namespace ({error.strerror})") from None
    return True
