"""Views, resizes and writes: every way in which an op changes a tensor that exists already."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from tests.device.compare import assert_identical
from tests.helpers import MiB
from vgpu import VGPUDevice
from vram import VirtualVRAM
from vram._checks._pool_invariants import check

pytestmark = pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")

N = 100_000  # floats: several frames of the smallest size


def out_grows_from_empty(x):
    out = x.new_empty(0)
    view = out.view(0)
    assert torch.add(x, 1, out=out) is out
    return out, view.as_strided((3,), (1,))


def out_regrows_in_its_storage(x):
    out = x.new_empty(N).resize_(0)
    address = out.data_ptr()
    torch.add(x, 1, out=out)
    assert out.untyped_storage().data_ptr() == address or not address
    return out


def out_outgrows_its_slice(x):
    base = x.new_zeros(3 * N)
    return torch.add(x, 1, out=base[N : N + 5]), base


def out_outgrows_into_untouched_memory(x):
    return torch.add(x, 1, out=x.new_empty(3 * N)[N : N + 5])


def out_outgrows_its_storage(x):
    base = x.new_ones(10)
    return torch.add(x, 1, out=base[5:]), base


def out_beside_an_input(x):
    torch.neg(x[-N // 4 :], out=x[:1])
    return x


def resize_keeps_contents(x):
    return x.resize_(3 * N)[:N]


def storage_freed_and_refilled(x):
    values, storage = x.clone(), x.untyped_storage()
    storage.resize_(0)
    storage.resize_(4 * N)
    return x.copy_(values)


def set_shares_and_grows(x):
    other = x.new_empty(0).set_(x.untyped_storage(), 5, (2, N))
    other.fill_(3)
    return x, other.is_set_to(x), x.new_ones(2).set_()


def writes_through_views(x):
    x.view(100, -1).t()[7].fill_(3)
    x.view(torch.int32)[::2].bitwise_xor_(1)
    torch.view_as_complex(x.view(-1, 2)).conj().mul_(2j)
    return x


def undeclared_writes(x):
    mean, variance = x.new_zeros(N // 4), x.new_ones(N // 4)
    F.batch_norm(x.view(4, -1), mean, variance, training=True)
    torch.batch_norm_update_stats(x.view(4, -1), mean, variance, 0.5)
    return mean, variance


def many_operands(x):
    pieces = [piece.clone() for piece in x.chunk(100)]
    return torch.cat(pieces + pieces + list(x.chunk(50)))


def raw_pointers(x):
    x.untyped_storage()[N : 3 * N].fill_(0)
    return x


def same_shape_keeps_the_storage(x):
    wide = x[:1].clone().expand(1 << 20)
    wide.resize_as_(wide), wide.resize_(1 << 20)
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.set_(x.untyped_storage(), 4, x.shape)
    return wide, x.new_tensor([wide.untyped_storage().nbytes(), x.untyped_storage().nbytes()])


def lazy_clone(x):
    return x._lazy_clone().add_(1), x


@pytest.mark.parametrize(
    "case",
    [
        out_grows_from_empty,
        out_regrows_in_its_storage,
        out_outgrows_its_slice,
        out_outgrows_into_untouched_memory,
        out_outgrows_its_storage,
        out_beside_an_input,
        resize_keeps_contents,
        storage_freed_and_refilled,
        set_shares_and_grows,
        writes_through_views,
        undeclared_writes,
        many_operands,
        raw_pointers,
        same_shape_keeps_the_storage,
        lazy_clone,
    ],
)
def test_as_on_the_cpu(any_vgpu, case):
    x = torch.randn(N)
    actual = case(x.vgpu())
    any_vgpu.ones(8 * N).mul(2)  # recycles frames, which would expose a write that the pager missed
    assert_identical(actual, case(x))
    check(any_vgpu.vram._handle)


def test_overlap_is_detected(vgpu):
    x = vgpu.arange(9.0)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])


def test_a_freed_storage_raises(vgpu):
    x = vgpu.ones(N)
    x.untyped_storage().resize_(0)
    assert vgpu.vram.stats()["allocated"] == 0
    for use in (x.sum, x.cpu, x.zero_):
        with pytest.raises(RuntimeError, match="resized or freed"):
            use()


def test_an_op_on_a_slice_pages_in_only_the_slice():
    vgpu = VGPUDevice(VirtualVRAM(ram="16MiB"))
    rows = vgpu.empty(32, MiB)
    for number, row in enumerate(rows):
        torch.add(vgpu.zeros(MiB), number, out=row)
    assert [row.mean().item() for row in rows] == list(range(32))
    assert vgpu.vram.stats()["peak_resident"] <= 16 * MiB


def test_deterministic_mode_fills_new_memory(vgpu):
    torch.use_deterministic_algorithms(True)
    try:
        assert vgpu.empty(3).isnan().all() and vgpu.ones(1).resize_(3).isnan().tolist() == [False, True, True]
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads_compute_while_others_evict():
    vgpu = VGPUDevice(VirtualVRAM(ram="1MiB"))
    shared = vgpu.arange(float(N))

    def work(seed):
        rng = random.Random(seed)
        for _ in range(40):
            x = torch.randn(4, rng.randrange(1, N // 4))
            assert_identical(*(undeclared_writes(t.new_ones(N) * t[0, 0] + s) for t, s in pairs(x)))
            assert_identical(*(t.mul_(2).sort().values + s[: t.size(1)] for t, s in pairs(x)))

    def pairs(x):
        return (x.vgpu(), shared), (x, shared.cpu())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    check(vgpu.vram._handle)
    assert vgpu.vram.stats()["allocated"] == 4 * N
