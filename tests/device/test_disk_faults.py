"""A spill disk that loses data or fills up never leads to a wrong value."""

import contextlib
import itertools
import os
import resource

import pytest
import torch

from tests.helpers import MiB, python, spill_files
from vgpu import VGPUDevice
from vram import VirtualVRAM
from vram._checks._pool_invariants import check


def zero_some_sectors(file):
    for offset in range(MiB, os.fstat(file.fileno()).st_size, 2 * MiB):
        os.pwrite(file.fileno(), bytes(512), offset)


def damage(folder, how=zero_some_sectors):
    for path in spill_files(folder):
        with open(path, "r+b") as file:
            how(file)


USES = {
    "copy": lambda x: x.cpu(),
    "clone": lambda x: x.clone().cpu(),
    "product": lambda x: (x @ torch.ones(1024, 1, device=x.device) / 1024).cpu(),
    "in_place": lambda x: x.mul_(1).cpu(),
    "rows": lambda x: x[256].cpu(),
    "grown": lambda x: x.resize_(2048, 1024)[:1024].cpu(),
}


@pytest.mark.parametrize("how", [zero_some_sectors, lambda file: file.truncate(MiB)])
@pytest.mark.parametrize("passes", [0, 12])  # after many clean passes, checks of an unchanged file are skipped
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_lost_data_raises_and_the_pool_goes_on(tmp_path, use, passes, how):
    vgpu = VGPUDevice(VirtualVRAM(ram="16MiB", spill_dir=tmp_path))
    tensors, raised = [vgpu.full((1024, 1024), 7.0) for _ in range(12)], 0
    assert all(x.sum() == 7 * MiB for _ in range(passes) for x in tensors)
    damage(tmp_path, how)
    for x in tensors:
        try:
            assert (use(x) == 7).all()
        except RuntimeError as error:
            assert "lost" in str(error) and str(tmp_path) in str(error)
            raised += 1
    assert raised >= 8
    del tensors, x
    assert all(x.sum() == 3 * MiB for x in [vgpu.full((1024, 1024), 3.0) for _ in range(12)])
    check(vgpu.vram._handle)


def test_what_was_written_from_lost_data_is_lost_too(tmp_path):
    vgpu = VGPUDevice(VirtualVRAM(ram="16MiB", spill_dir=tmp_path))
    tensors = [vgpu.full((1024, 1024), 7.0) for _ in range(12)]
    damage(tmp_path)
    for x in tensors:
        total = vgpu.ones(1024, 1024)
        with contextlib.suppress(RuntimeError):
            total += x
        with contextlib.suppress(RuntimeError):
            assert total.cpu().unique().tolist() in ([1], [8])


WRITES = [
    lambda x: torch.full((len(x) + 5000,), 7.0, out=x),
    lambda x: torch.sort(-x, out=(x, x.new_empty(0, dtype=torch.long))),
    lambda x: torch.cat([-x, -x], out=x),
    lambda x: torch.arange(2 * len(x), out=x),
    lambda x: torch.matmul(-x[:, None], x[:2][None].clone(), out=x),
    lambda x: torch.linalg.norm(x.expand(2, -1) * 3, dim=0, out=x),
    lambda x: x.cumsum_(0),
]


def write_to_a_full_disk():
    """Returns how many calls raised."""
    vgpu, raised = VGPUDevice(VirtualVRAM(ram="4MiB")), 0
    for write, length, others, room in itertools.product(WRITES, (100_000, 700_000), (0, 2, 4), range(0, 12, 4)):
        x, rest = vgpu.ones(length + 9000).resize_(length), [vgpu.ones(300_000) for _ in range(others)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (room * MiB + 4096, -1))
        try:
            write(x)
            expected = torch.ones(length)
            write(expected)
        except RuntimeError:
            expected, raised = torch.ones(length), raised + 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert torch.equal(x.cpu(), expected) and all(other.sum() == 300_000 for other in rest)
        del x, rest
    return raised


def test_a_full_disk_leaves_an_out_as_it_was_or_fully_written():
    python("from tests.device.test_disk_faults import *; assert write_to_a_full_disk() > 10")
