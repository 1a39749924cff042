import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, MiB, bytes_from_disk, drop_page_cache, process_memory, python, spill_files
from vram import VirtualVRAM
from vram._base import _host


def filled(vram, count, nbytes=4 * MiB):
    blocks = [vram.allocate(nbytes) for _ in range(count)]
    for value, block in enumerate(blocks):
        np.frombuffer(block.view(), np.uint8)[:] = value
    return blocks


def intact(blocks):
    return all((np.frombuffer(b.view(readonly=True), np.uint8) == value).all() for value, b in enumerate(blocks))


def is_cached(block):
    answer = ctypes.c_ubyte()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(block.address), 1, ctypes.byref(answer)) == 0
    return answer.value & 1


def test_data_beyond_the_budget_goes_to_disk_and_comes_back():
    before = process_memory()
    vram = VirtualVRAM(ram="32MiB")
    blocks = filled(vram, 64)
    stats = vram.stats()
    assert (stats["resident"], stats["spilled"], stats["bytes_written"]) == (32 * MiB, 224 * MiB, 224 * MiB)
    assert intact(blocks)
    assert vram.stats()["peak_resident"] == 32 * MiB
    assert vram.stats()["bytes_read"] >= 224 * MiB
    assert process_memory() - before < 48 * MiB


def test_a_loop_reads_only_what_does_not_fit_and_writes_once():
    vram = VirtualVRAM(ram="64MiB")
    blocks = filled(vram, 32)
    for _ in range(3):
        assert intact(blocks)
    before = vram.stats()["bytes_read"]
    for _ in range(10):
        assert intact(blocks)
    assert vram.stats()["bytes_read"] - before <= 10 * 1.1 * 64 * MiB  # least-recently-used reads all 128 MiB
    assert vram.stats()["bytes_written"] <= 128 * MiB


def test_hits_misses_and_waiting_are_counted():
    vram = VirtualVRAM(ram="16MiB")
    blocks = filled(vram, 4)
    assert intact(blocks)
    assert [vram.stats()[name] for name in ("hits", "misses", "hit_rate", "disk_wait_seconds")] == [8, 0, 1.0, 0.0]
    assert intact(filled(vram, 8)) and intact(blocks)
    stats = vram.stats()
    assert stats["misses"] * 2 * MiB == stats["bytes_read"] and stats["hits"] + stats["misses"] == 32
    assert stats["hit_rate"] == stats["hits"] / 32 and stats["disk_wait_seconds"] > 0


@pytest.mark.parametrize("silenced", [False, True])
def test_spilling_is_announced_once(tmp_path, silenced):
    lines = python(f"""
        import logging
        from tests.pool.test_pager import *
        logging.getLogger("vram").disabled = {silenced}
        assert intact(filled(VirtualVRAM(ram="16MiB"), 4))
        assert intact(filled(VirtualVRAM(ram="16MiB", spill_dir={str(tmp_path)!r}), 12))
    """).stderr.splitlines()
    assert len(lines) == (0 if silenced else 1)
    assert all(part in line for line in lines for part in (str(tmp_path), "16.00 MiB of RAM", "ram="))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_the_next_victim_is_written_in_the_background(tmp_path):
    vram = VirtualVRAM(ram="64MiB", spill_dir=tmp_path)
    blocks = filled(vram, 17)
    (file,) = spill_files(tmp_path)
    assert eventually(lambda: file.stat().st_blocks * 512 > vram.stats()["spilled"] + MiB)
    assert intact(blocks)


@pytest.mark.skipif("_VRAM_POSIX_ONLY" in os.environ, reason="POSIX cannot tell what is in the page cache")
def test_a_loop_is_read_ahead_from_a_cold_disk():
    vram = VirtualVRAM(ram="32MiB")
    blocks = filled(vram, 64)
    for _ in range(3):
        assert intact(blocks)
    drop_page_cache(spill_files(vram.spill_dir))
    if sum(map(is_cached, blocks)) > 16:
        pytest.skip("this file system keeps its page cache")
    assert intact(blocks[:20])
    assert eventually(lambda: all(map(is_cached, blocks[34:42])))
    assert vram.stats()["peak_resident"] == 32 * MiB


def test_the_page_cache_keeps_only_what_the_machine_can_spare_and_what_is_in_use(monkeypatch):
    monkeypatch.setattr(_host, "default_ram", lambda: 128 * MiB)
    vram = VirtualVRAM(ram="32MiB")  # so 16 frames are resident, 80 may be cached, and 64 are read ahead
    blocks = filled(vram, 256, 2 * MiB)
    assert intact(blocks)
    drop_page_cache(spill_files(vram.spill_dir))
    if sum(map(is_cached, blocks)) > 128:
        pytest.skip("this file system keeps its page cache")
    for _ in range(3):
        assert intact(blocks)
    assert 64 < sum(map(is_cached, blocks)) < 200  # the system reads ahead a little too
    for _ in range(20):
        assert intact(blocks[:90])
    before = bytes_from_disk()
    assert intact(blocks[:90]) and bytes_from_disk() - before < 32 * MiB


def test_alternating_states_take_few_mappings():
    def mappings():
        return Path("/proc/self/maps").read_text().count("\n")

    before, stride = mappings(), 20 * MiB
    block = VirtualVRAM("100GiB", ram="512KiB").allocate("100GiB")
    for offset in range(0, block.nbytes, stride):  # 5,120 frames with data, and empty ones between them
        block.view(offset, 8)[:] = offset.to_bytes(8, "little")
    for offset in range(0, block.nbytes, 3 * stride):
        assert block.view(offset, 8, readonly=offset % 7 > 3) == offset.to_bytes(8, "little")
    assert mappings() - before < 100


def test_freed_data_is_never_written():
    vram = VirtualVRAM(ram="16MiB")
    for _ in range(20):
        filled(vram, 3)
    assert vram.stats()["bytes_written"] == 0


def test_a_view_stays_in_ram_even_over_the_budget():
    vram = VirtualVRAM(ram="16MiB")
    with vram.allocate(32 * MiB).view() as view:
        view[:4] = b"held"
        others = filled(vram, 4)
        assert vram.stats()["resident"] == 32 * MiB
        assert view[:4] == b"held"
    assert intact(others)
    assert vram.stats()["resident"] <= 16 * MiB


def test_a_write_under_a_read_pin_is_kept():
    block = VirtualVRAM(ram=1).allocate(MiB)
    block.view()[:3] = b"old"
    with block.view(readonly=True):
        ctypes.memmove(block.address, b"new", 3)
    assert bytes(block.view(0, 3)) == b"new"


def test_spill_files_are_nameless_private_and_shrink(tmp_path):
    vram = VirtualVRAM(ram="16MiB", spill_dir=tmp_path)
    blocks = filled(vram, 20)
    (file,) = spill_files(tmp_path)
    assert not list(tmp_path.iterdir())
    assert file.stat().st_mode & 0o077 == 0
    assert file.stat().st_blocks * 512 >= 64 * MiB
    del blocks[1:]
    assert vram.stats()["spilled"] <= 4 * MiB
    assert file.stat().st_blocks * 512 <= 5 * MiB or "_VRAM_POSIX_ONLY" in os.environ
    del vram
    assert intact(blocks)
    del blocks
    assert not spill_files(tmp_path)


def test_a_killed_process_leaves_nothing(tmp_path):
    script = f"""
        import os, numpy, vram
        pool = vram.VirtualVRAM(ram=1, spill_dir={str(tmp_path)!r})
        pool.storage.store_tensor(0, numpy.ones(1000))
        assert pool.stats()["spilled"]
        os.kill(os.getpid(), 9)
    """
    assert python(script, check=False).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_a_vanished_spill_folder_loses_nothing(tmp_path):
    folder = tmp_path / "spill"
    folder.mkdir()
    vram = VirtualVRAM(ram="16MiB", spill_dir=folder)
    blocks, extra = filled(vram, 4), vram.allocate(4 * MiB)
    folder.rmdir()
    with pytest.raises(FileNotFoundError, match=f"could not create its spill file in {folder}"):
        extra.view()
    assert intact(blocks)
    folder.mkdir()
    assert len(extra.view()) == 4 * MiB
    assert intact(blocks)


def test_a_full_disk_loses_nothing(tmp_path):
    python(f"""
        import resource, pytest
        from tests.pool.test_pager import *
        vram = VirtualVRAM(ram="16MiB", spill_dir={str(tmp_path)!r})
        blocks = filled(vram, 6)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9 * MiB, -1))  # the next write is short, then fails
        with pytest.raises(OSError, match="could not write its spill file in {tmp_path}: File too large"):
            filled(vram, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert intact(filled(vram, 8)) and intact(blocks)
    """)


def test_a_forked_child_cannot_harm_the_parent():
    python("""
        import pytest
        from tests.pool.test_pager import *
        spilled, in_ram = VirtualVRAM(ram="16MiB"), VirtualVRAM(ram="16MiB")
        on_disk, private = filled(spilled, 12), filled(in_ram, 4)
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="forked process.*spawn"):
                on_disk[0].view()
            ctypes.memset(on_disk[1].address, 99, MiB)
            del on_disk[:]
            spilled.empty_cache()
            assert intact(filled(in_ram, 8)) and intact(private)  # it spills into a file of its own
            private[1].view()[0] = 99
            os._exit(0)
        assert os.wait()[1] == 0
        assert intact(on_disk) and intact(private)
    """)


@pytest.mark.skipif("_VRAM_POSIX_ONLY" in os.environ, reason="already running on the POSIX paths")
@pytest.mark.slow
def test_without_linux_only_calls():
    files = ["tests/pool/test_pager.py", "tests/pool/test_stress.py"]
    command, env = [sys.executable, "-m", "pytest", "-q", *files], {**os.environ, "_VRAM_POSIX_ONLY": "1"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
