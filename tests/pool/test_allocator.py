import copy
import mmap

import numpy as np
import pytest

from tests.helpers import GiB, KiB, MiB, process_memory, python
from vram import OutOfMemoryError, VirtualVRAM


def fill(block, value):
    np.frombuffer(block.view(), np.uint8)[:] = value


def test_neither_package_imports_torch():
    python("import sys, vram; from vgpu import *; assert 'torch' not in sys.modules")


def test_allocated_is_rounded_to_the_alignment_only():
    vram = VirtualVRAM()
    blocks = [vram.allocate(nbytes) for nbytes in (0, 1, 64, 65, 3 * MiB + 1)]
    assert vram.stats()["allocated"] == 64 + 64 + 128 + 3 * MiB + 64
    assert blocks[1].address % mmap.PAGESIZE == 0
    assert [len(block.view()) for block in blocks] == [0, 1, 64, 65, 3 * MiB + 1]
    del blocks
    assert (vram.stats()["allocated"], vram.stats()["peak_allocated"]) == (0, 3 * MiB + 320)
    vram.reset_peak_stats()
    assert vram.stats()["peak_allocated"] == 0


def test_best_fit_splitting_and_merging():
    vram = VirtualVRAM()
    big, _a, small, middle, last, _b = (vram.allocate(n * KiB) for n in (9, 1, 4, 1, 2, 1))
    big_at, small_at = big.address, small.address
    big.free()
    small.free()
    front, rest = vram.allocate(3 * KiB), vram.allocate(1 * KiB)
    assert (front.address, rest.address) == (small_at, small_at + 3 * KiB)
    for block in (front, last, rest, middle):
        block.free()
    assert vram.allocate(7 * KiB).address == small_at
    assert vram.allocate(8 * KiB).address == big_at


def test_a_small_device_fills_exactly_and_fragments_cost_no_capacity():
    vram = VirtualVRAM("1MiB")
    blocks = [vram.allocate(KiB) for _ in range(1024)]
    with pytest.raises(OutOfMemoryError, match=r"allocate 1 bytes.*1.00 MiB is allocated.*VirtualVRAM\(size="):
        vram.allocate(1)
    del blocks[::2]
    assert vram.allocate(512 * KiB).nbytes == 512 * KiB


def test_a_vast_device_costs_nothing_until_used():
    before = process_memory()
    vram = VirtualVRAM("1TiB")
    with pytest.raises(MemoryError):
        vram.allocate("1025GiB")
    block = vram.allocate("1TiB")
    block.view(500 * GiB, 3)[:] = b"abc"
    assert bytes(block.view(500 * GiB, 3)) == b"abc"
    assert vram.stats()["resident"] == 2 * MiB
    assert process_memory() - before < 16 * MiB


def test_more_than_the_address_space_is_a_clear_error():
    vram = VirtualVRAM(2**62)
    with pytest.raises(OutOfMemoryError, match="refused to map"):
        vram.allocate(2**61)
    assert vram.stats()["allocated"] == 0


def test_empty_cache_returns_memory_around_live_blocks():
    vram = VirtualVRAM(ram="1GiB")
    freed, kept = vram.allocate(128 * MiB), vram.allocate(4 * MiB)
    fill(freed, 1)
    fill(kept, 2)
    freed.free()
    assert vram.stats()["reserved"] == vram.stats()["resident"] == 132 * MiB
    before = process_memory()
    vram.empty_cache()
    assert before - process_memory() > 120 * MiB
    assert vram.stats()["reserved"] == vram.stats()["resident"] == 4 * MiB
    assert bytes(kept.view()) == b"\2" * 4 * MiB
    kept.free()
    vram.empty_cache()
    assert vram.stats()["reserved"] == vram.stats()["resident"] == 0


def test_holes_between_blocks_take_no_ram():
    vram, fences = VirtualVRAM(ram="4GiB"), []
    for size in range(32, 64, 4):  # each is too large for every earlier hole
        block = vram.allocate(size * MiB)
        fences.append(vram.allocate(64 * MiB))
        fill(block, 1)
        block.free()
    assert vram.stats()["peak_resident"] <= 64 * MiB


def test_misuse_of_a_block_raises():
    block = VirtualVRAM().allocate(16)
    with pytest.raises(ValueError, match="not inside"):
        block.view(8, 9)
    with pytest.raises(TypeError, match="read-only"):
        block.view(readonly=True)[0] = 1
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.copy(block)
    array = np.frombuffer(block.view(), np.uint8)
    with pytest.raises(BufferError, match="still has a view"):
        block.free()
    exporter = block.view().obj
    del array
    block.free()
    for misuse in (block.free, block.view, lambda: block.address, lambda: memoryview(exporter)):
        with pytest.raises(ValueError, match="already freed"):
            misuse()


def test_a_view_keeps_its_block_and_pool_alive():
    view = VirtualVRAM(ram=1).allocate(MiB).view()
    view[-3:] = b"end"
    assert view[-3:] == b"end"
