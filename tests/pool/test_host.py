import os
from pathlib import Path

import pytest

from tests.helpers import GiB, MiB, python
from vram import VirtualVRAM
from vram._base import _host

needs_tmpfs = pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm, a tmpfs")


def machine(root, files):
    for name, content in {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {16 * MiB} kB\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def test_default_is_half_of_available(tmp_path):
    assert (
        _host.default_ram(machine(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"})) == 8 * GiB
    )


def test_limit_of_an_enclosing_cgroup_counts_and_page_cache_does_not(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 4 * GiB,
        "sys/fs/cgroup/pod/memory.current": 3 * GiB,
        "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GiB}\ninactive_file {GiB}",
    }
    assert _host.default_ram(machine(tmp_path, files)) == GiB


def test_cgroup_v1_mounted_at_the_containers_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GiB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GiB,
    }
    assert _host.default_ram(machine(tmp_path, files)) == GiB // 2


def test_defaults_on_this_machine():
    vram = VirtualVRAM()
    assert vram.size == 16 * GiB
    assert 0 < vram.ram <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def test_bad_spill_folders(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        VirtualVRAM(spill_dir=tmp_path / "missing")
    with pytest.raises(NotADirectoryError, match="not a folder"):
        VirtualVRAM(spill_dir=tmp_path / "file")


def test_a_read_only_spill_folder():
    python("""
        import os, pytest, vram
        if os.getuid() == 0:
            os.setuid(65534)  # permissions do not stop root
        with pytest.raises(PermissionError, match="/usr is not writable"):
            vram.VirtualVRAM(spill_dir="/usr")
    """)


def test_relative_spill_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert VirtualVRAM(spill_dir=".").spill_dir == tmp_path


@needs_tmpfs
def test_tmpfs_is_warned_of_and_never_the_default(monkeypatch):
    with pytest.warns(RuntimeWarning, match="tmpfs"):
        VirtualVRAM(spill_dir="/dev/shm")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert VirtualVRAM().spill_dir != Path("/dev/shm")
