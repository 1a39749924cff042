"""Random work on the allocator and pager, with every block's contents and the pool's invariants checked."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.helpers import KiB, MiB, spill_files
from vram import OutOfMemoryError, VirtualVRAM
from vram._checks._pool_invariants import check

CAPACITY, FRAME = 4 * MiB, 64 * KiB
SIZES = st.integers(0, 2 * KiB) | st.integers(0, 600 * KiB) | st.integers(1, 8).map(lambda n: n * FRAME // 2)
CHOICE, SHARE = st.integers(0, 1000), st.floats(0, 1)

has_blocks = precondition(lambda self: self.blocks)


def rounded(nbytes):
    return -(-nbytes // 64) * 64


class PoolMachine(RuleBasedStateMachine):
    @initialize(ram=st.sampled_from([1, FRAME, 3 * FRAME, 8 * FRAME, 15 * FRAME]), spare=st.sampled_from([1, CAPACITY]))
    def create(self, ram, spare):
        with mock.patch("vram._base._host.default_ram", return_value=spare):  # past it, pins are served from the file
            self.vram = VirtualVRAM(CAPACITY, ram=ram)
        self.blocks = []  # each with the bytes that it should hold, and which of them were ever written
        self.views = []
        self.random = np.random.default_rng(0)

    def pick(self, choice):
        return self.blocks[choice % len(self.blocks)]

    @rule(nbytes=SIZES, write=st.booleans())
    def allocate(self, nbytes, write):
        if self.vram.stats()["allocated"] + rounded(nbytes) > CAPACITY:
            with pytest.raises(OutOfMemoryError):
                self.vram.allocate(nbytes)
            return
        fits = [hole for hole in check(self.vram._handle)[rounded(nbytes) > FRAME // 2] if hole[0] >= nbytes]
        block = self.vram.allocate(nbytes)
        if fits and nbytes:
            assert block.address == min(fits)[1]
        self.blocks.append((block, np.zeros(nbytes, np.uint8), np.zeros(nbytes, bool)))
        if write:
            self.write(len(self.blocks) - 1, 0, 1)

    @has_blocks
    @rule(choice=CHOICE, start=SHARE, stop=SHARE)
    def write(self, choice, start, stop):
        block, expected, written = self.pick(choice)
        start, stop = sorted(int(share * block.nbytes) for share in (start, stop))
        data = self.random.bytes(stop - start)
        block.view(start, stop - start)[:] = data
        expected[start:stop], written[start:stop] = np.frombuffer(data, np.uint8), True

    @has_blocks
    @rule(choice=CHOICE, readonly=st.booleans())
    def read(self, choice, readonly):
        block, expected, written = self.pick(choice)
        assert np.array_equal(np.frombuffer(block.view(readonly=readonly), np.uint8)[written], expected[written])

    @has_blocks
    @rule(choice=CHOICE, readonly=st.booleans())
    def hold(self, choice, readonly):
        entry = self.pick(choice)
        self.views.append((entry, entry[0].view(readonly=readonly)))

    @precondition(lambda self: self.views)
    @rule(choice=CHOICE)
    def release(self, choice):
        (_, expected, written), view = self.views.pop(choice % len(self.views))
        assert np.array_equal(np.frombuffer(view, np.uint8)[written], expected[written])

    @has_blocks
    @rule(choice=CHOICE)
    def free(self, choice):
        entry = self.pick(choice)
        if any(held is entry for held, _ in self.views):
            with pytest.raises(BufferError):
                entry[0].free()
        else:
            self.blocks.pop(choice % len(self.blocks))[0].free()

    @rule()
    def empty_cache(self):
        self.vram.empty_cache()

    @invariant()
    def books_balance(self):
        check(self.vram._handle)
        stats = self.vram.stats()
        assert stats["allocated"] == sum(rounded(block.nbytes) for block, _, _ in self.blocks)
        assert self.views or stats["resident"] <= self.vram.ram

    def teardown(self):
        if not hasattr(self, "vram"):
            return
        self.views.clear()
        for choice in range(len(self.blocks)):
            self.read(choice, True)
        self.blocks.clear()
        self.vram.empty_cache()
        assert [self.vram.stats()[name] for name in ("allocated", "reserved", "resident", "spilled")] == [0] * 4


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(
    max_examples=100, stateful_step_count=80, derandomize=True, deadline=None, database=None
)


def test_many_equal_holes_are_taken_lowest_first():
    vram, order = VirtualVRAM(), random.Random(0)
    blocks = [vram.allocate(4096 + 64 * order.randrange(3)) for _ in range(4000)]
    for block in order.sample(blocks[:-2:2], 1500):
        block.free()
    holes = sorted(check(vram._handle)[0])[:-1]
    refilled = [vram.allocate(size) for size, _ in holes]
    assert [block.address for block in refilled] == [address for _, address in holes]
    check(vram._handle)


def chill(folder):
    """Drops the spill files from the page cache, which puts the prefetching threads to work."""
    with contextlib.suppress(OSError):  # another thread may close one
        for file in spill_files(folder):
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize(("ram", "largest", "steps"), [("512KiB", 200 * KiB, 2000), ("128MiB", 12 * MiB, 200)])
def test_threads(ram, largest, steps, tmp_path):
    vram = VirtualVRAM("4GiB", ram=ram, spill_dir=tmp_path)

    def work(seed):
        rng, mine = random.Random(seed), []
        for _ in range(steps):
            action = rng.random()
            if action < 0.3 or not mine:
                block, value = vram.allocate(rng.randrange(1, rng.choice([KiB, largest]))), rng.randrange(256)
                np.frombuffer(block.view(), np.uint8)[:] = value
                mine.append((block, value))
                continue
            block, value = mine.pop(rng.randrange(len(mine)))
            assert (np.frombuffer(block.view(readonly=True), np.uint8) == value).all()
            if action < 0.55:
                block.free()
            elif action < 0.98:
                np.frombuffer(block.view(), np.uint8)[:] ^= 0x5A
                mine.append((block, value ^ 0x5A))
            else:
                vram.empty_cache()
                chill(tmp_path)
        return mine

    with ThreadPoolExecutor(6) as threads:
        survivors = [entry for mine in threads.map(work, range(6)) for entry in mine]
    check(vram._handle)
    assert all((np.frombuffer(block.view(), np.uint8) == value).all() for block, value in survivors)
    assert vram.stats()["allocated"] == sum(rounded(block.nbytes) for block, _ in survivors)
    assert vram.stats()["bytes_read"] > 0
