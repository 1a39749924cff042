"""What this machine can spare: memory, within any container limit, and a folder on a real disk."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# For cgroup v2 and v1: the limits, the usage, and the part of the usage that is page cache.
_CGROUP_V2 = (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))

_SMALLEST_DEFAULT = 16 << 20


def default_ram(root: Path = Path("/")) -> int:
    """Half of the memory that is available now. The other half is for the program and the page cache."""
    return max(min([_system_available(root), *_container_headroom(root)]) // 2, _SMALLEST_DEFAULT)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _system_available(root: Path) -> int:
    kibibytes = _fields(root / "proc/meminfo").get("MemAvailable")
    if kibibytes is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return kibibytes * 1024


def _container_headroom(root: Path) -> Iterator[int]:
    """What is left under each limit of this process's control group and of the groups above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_files, usage_file, cache_fields = _CGROUP_V1 if controllers else _CGROUP_V2
        leaf = PurePosixPath(group.lstrip("/"))
        for level in (leaf, *leaf.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            for limit in filter(str.isdigit, (_read(folder / name) for name in limit_files)):
                stat = _fields(folder / "memory.stat")
                cache = sum(stat.get(field, 0) for field in cache_fields)
                yield int(limit) - max(int(_read(folder / usage_file) or 0) - cache, 0)


def spill_folder(requested: str | os.PathLike[str] | None) -> Path:
    """The folder to spill into, as an absolute path."""
    if requested is None:
        usual = [os.environ.get("TMPDIR"), "/var/tmp", "/tmp", os.path.expanduser("~")]
        writable = [Path(folder).absolute() for folder in usual if folder and _is_writable(folder)]
        # With no disk to be found the pool still works; an eviction then reports the folder.
        return next((folder for folder in writable if not _is_in_ram(folder)), (writable or [Path("/var/tmp")])[0])
    if not isinstance(requested, str | os.PathLike):
        raise TypeError(f"spill_dir must be a path, not {type(requested).__name__}")
    folder = Path(requested).expanduser().absolute()
    if not folder.exists():
        raise FileNotFoundError(f"spill_dir {folder} does not exist: create it, or choose another folder")
    if not folder.is_dir():
        raise NotADirectoryError(f"spill_dir {folder} is not a folder: name the folder that spill files go into")
    if not _is_writable(folder):
        raise PermissionError(f"spill_dir {folder} is not writable: change its permissions, or choose another folder")
    if _is_in_ram(folder):
        warnings.warn(
            f"spill_dir {folder} is on tmpfs, which is RAM, so spilling there saves no memory: choose a real disk",
            RuntimeWarning,
            stacklevel=3,
        )
    return folder


def _is_writable(folder: str | Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _is_in_ram(folder: Path) -> bool:
    device = folder.stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs|devtmpfs) "
    return re.search(mount, _read(Path("/proc/self/mountinfo")), re.MULTILINE) is not None
