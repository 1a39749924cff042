"""What a card refuses, and the near misses that it allows."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.helpers import MiB, process_memory
from vgpu import VGPUDevice
from vram import VirtualVRAM

MIXES = {
    "add": lambda x, other: x + other,
    "reflected": lambda x, other: other + x,
    "one_element": lambda x, other: x * other[0, :1],
    "in_place_on_other": lambda x, other: other.add_(x),
    "in_place_on_scalar": lambda x, other: other.sum().add_(x.sum()),
    "out": lambda x, other: torch.neg(x, out=other),
    "compare": lambda x, other: x == other,
    "equal": torch.equal,
    "matmul": lambda x, other: x @ other,
    "cat": lambda x, other: torch.cat([x, other]),
    "where": lambda x, other: torch.where(other > 0, x, x),
    "embedding": lambda x, other: F.embedding(other.long(), x),
    "convolution": lambda x, other: F.conv1d(x[None], other[None]),
    "loss": lambda x, other: F.cross_entropy(x, other[0].long()),
    "mask": lambda x, other: x.masked_fill(other > 0, 0),
    "index_put_values": lambda x, other: x.index_put_((x[0].long(),), other),
    "index_on_device": lambda x, other: other[x[0].long()],
    "foreach": lambda x, other: torch._foreach_add([x], [other]),
    "sparse": lambda x, other: x.to_sparse() @ other,
    "lstm": lambda x, other: nn.LSTM(2, 2).to(x.device)(other),
}


@pytest.mark.parametrize("other", ["cpu", "vgpu:1"])
@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_mixed_devices_are_refused(vgpu, second, mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(vgpu.ones(2, 2), torch.ones(2, 2, device=other))


def test_a_scalar_on_another_device_is_refused(vgpu, second):
    with pytest.raises(RuntimeError, match="vgpu:0 and vgpu:1"):
        vgpu.ones(2) * second.tensor(2.0)


def test_cpu_scalars_and_indices_are_allowed(any_vgpu):
    x, two = any_vgpu.arange(3.0), torch.tensor(2.0)
    assert (x * two).tolist() == [0, 2, 4] and (two - x).tolist() == [2, 1, 0] and two.is_cpu
    assert torch.where(x > 0, x, two).tolist() == [2, 1, 2]
    for index in (torch.tensor([0, 2]), torch.tensor([True, False, True]), [0, 2]):
        assert x[index].is_vgpu and x[index].tolist() == [0, 2]
    x[torch.tensor([0, 1])] = two
    assert x.tolist() == [2, 2, 2]


def test_host_only_things_are_refused(vgpu):
    x = vgpu.ones(2)
    with pytest.raises(TypeError, match="can't convert vgpu:0 device type tensor to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="Expected a 'vgpu' device type for generator but found 'cpu'"):
        vgpu.randn(2, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.randn(2, generator=torch.Generator("vgpu"))
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        x.pin_memory()


def test_sharing_between_processes_is_refused(vgpu):
    x = vgpu.ones(4, 2)
    workers = DataLoader(x, num_workers=1, timeout=60)
    for share in (x.share_memory_, lambda: ForkingPickler.dumps(x), lambda: list(workers)):
        with pytest.raises(NotImplementedError, match=r"cannot be shared.*cpu\(\)"):
            share()
    assert ForkingPickler.loads(ForkingPickler.dumps(x.cpu().share_memory_())).is_shared()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_unsupported_kinds_of_tensor_say_so(vgpu):
    with pytest.raises(NotImplementedError, match="quantized tensors are not supported"):
        torch.quantize_per_tensor(vgpu.ones(2), 0.1, 0, torch.qint8)
    assert vgpu.vram._handle.stats()["scratch"] == 0


TOO_LARGE = {
    "factory": lambda x: torch.zeros(2**40, device="vgpu"),
    "just_over": lambda x: x + x,
    "broadcast": lambda x: x[:, None] + x,
    "matmul": lambda x: x[:, None] @ x[None],
    "softmax": lambda x: x.softmax(0),
    "promotion": lambda x: x > x[:9, None].double(),
    "out": lambda x: torch.neg(x, out=x.new_empty(0)),
    "resize": lambda x: x.resize_(2 * x.numel()),
    "depends_on_values": lambda x: x[:1].repeat_interleave(torch.tensor([2**34], device="vgpu")),
    "from_cpu": lambda x: torch.empty(x.shape).to("vgpu"),
}


@pytest.mark.parametrize("too_large", TOO_LARGE.values(), ids=TOO_LARGE)
def test_out_of_memory_comes_before_memory_is_touched(too_large):
    vgpu = VGPUDevice(VirtualVRAM("64MiB"))
    x = vgpu.ones(10 * MiB)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate.*capacity of 64.00 MiB.*VirtualVRAM\(size="):
        too_large(x)
    stats = vgpu.vram._handle.stats()
    assert stats["peak_resident"] <= 42 * MiB and stats["scratch"] == 0 and stats["out_of_memory_errors"] == 1
    assert stats["allocated"] == 40 * MiB and x.sum().item() == 10 * MiB


def test_the_commonest_failure_costs_no_memory():
    x = VGPUDevice(VirtualVRAM("1GiB")).ones(MiB)
    before = process_memory()
    with pytest.raises(torch.OutOfMemoryError):
        x[:, None] * x
    assert process_memory() - before < 8 * MiB


def test_small_results_run_out_too():
    vgpu, results = VGPUDevice(VirtualVRAM("1MiB")), []
    x = vgpu.ones(1024)
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            results.append(x + x)
    assert len(results) == 255
    results.clear()
    assert (x + x).sum().item() == 2048


def test_a_cpu_kernels_temporaries_are_not_device_memory():
    vgpu = VGPUDevice(VirtualVRAM("2MiB"))
    x, weight = vgpu.ones(1, 8, 128, 128, dtype=torch.double), vgpu.ones(1, 8, 7, 7, dtype=torch.double)
    assert F.conv2d(x, weight).max().item() == 8 * 49
    assert vgpu.vram.stats()["peak_resident"] > 32 * MiB  # the kernel unfolds its input


def test_a_scalar_result_does_not_keep_its_temporary(vgpu):
    x = vgpu.ones(MiB)
    loss = F.mse_loss(x, x)
    assert vgpu.vram.stats()["allocated"] == 4 * MiB + 64 and loss.untyped_storage().nbytes() == 4
