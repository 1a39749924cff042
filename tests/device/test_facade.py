"""VGPUDevice, VGPUTensor and to_vgpu, and which pool a tensor goes to."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import MiB, python, spill_files
from vgpu import VGPUDevice, VGPUTensor, init_vgpu_backend, to_vgpu
from vram import VirtualVRAM


def allocated(vgpu):
    return vgpu.vram.stats()["allocated"]


def test_names(vgpu, second):
    assert init_vgpu_backend() is init_vgpu_backend() is True
    assert (str(vgpu), repr(vgpu), repr(second)) == ("vgpu:0", "VGPUDevice(vgpu:0)", "VGPUDevice(vgpu:1)")
    assert vgpu.device() == torch.device("vgpu:0") and isinstance(vgpu.device(), torch.device)


def test_the_bare_name_works_with_no_facade():
    python("""
        import pytest, torch, vgpu
        torch.manual_seed(5)
        vgpu.init_vgpu_backend()
        assert torch.equal(torch.randn(4, device="vgpu").cpu(), torch.randn(4))
        with pytest.raises(RuntimeError, match=r"vgpu:1 does not exist.*VGPUDevice\\(device_index=1\\)"):
            torch.ones(1, device="vgpu:1")
        vgpu.VGPUDevice(device_index=2)
        assert torch.accelerator.device_count() == 3 and torch.rand(1, device="vgpu:1").device.index == 1
    """)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("tensor", ([[1, 2], [3, 4]],)),
        ("zeros", (2, 3)),
        ("ones", ((2, 3),)),
        ("full", ((2,), 7.0)),
        ("eye", (3,)),
        ("arange", (1, 9, 2)),
        ("linspace", (0, 1, 5)),
        ("logspace", (0, 1, 5)),
        ("rand", (5,)),
        ("randn", (5, 7)),
        ("randint", (9, (4,))),
        ("randperm", (6,)),
        ("zeros_like", (torch.ones(3),)),
        ("randn_like", (torch.ones(3),)),
    ],
)
def test_factories_use_their_own_pool(vgpu, name, args):
    newer = VGPUDevice()
    torch.manual_seed(0)
    tensor = getattr(vgpu, name)(*args)
    assert tensor.device == vgpu.device() and torch.equal(tensor.cpu(), getattr(torch, name)(*args))
    assert allocated(vgpu) > 0 and newer.vram.stats()["peak_allocated"] == 0


def test_factory_keywords(vgpu):
    tensor = vgpu.empty(2, dtype=torch.half, requires_grad=True, device="vgpu")
    assert (tensor.dtype, tensor.requires_grad, tensor.is_leaf) == (torch.half, True, True)
    with pytest.raises(ValueError, match=r"use torch\.ones"):
        vgpu.ones(2, device="cpu")


def test_bad_arguments(vgpu):
    with pytest.raises(TypeError, match="must be a VirtualVRAM"):
        VGPUDevice("2GiB")
    with pytest.raises(TypeError, match="must be an integer"):
        VGPUDevice(device_index="0")
    with pytest.raises(TypeError, match="VGPUTensor"):
        to_vgpu([1.0])
    with pytest.raises(ValueError, match="Expected a vgpu device"):
        VGPUTensor([1.0], device="cpu")
    for missing in (
        lambda: VGPUDevice(device_index=-1),
        lambda: VGPUDevice(device_index=99),
        lambda: VGPUTensor([1.0], device=15),
        lambda: torch.ones(1).to("vgpu:15"),
        lambda: vgpu.ones(1).to("vgpu:15"),
        lambda: torch.empty(0, device="vgpu:15"),
        lambda: torch.tril_indices(2, 2, device="vgpu:15"),
        lambda: torch.Generator("vgpu:15"),
        lambda: torch.vgpu.set_device(15),
    ):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            missing()


@pytest.mark.parametrize(
    "data", [[1.0, 2.0], np.array([1, 2], np.float32), torch.tensor([1.0, 2.0], requires_grad=True)]
)
def test_vgpu_tensor_is_an_ordinary_leaf(vgpu, data):
    tensor = VGPUTensor(data, requires_grad=True)
    assert type(tensor) is torch.Tensor and tensor.is_leaf and tensor.tolist() == [1.0, 2.0]
    parameter = nn.Parameter(tensor)
    (parameter * parameter).sum().backward()
    assert all(isinstance(t, VGPUTensor) for t in (tensor, tensor + 1, parameter, parameter.grad))
    assert not any(isinstance(other, VGPUTensor) for other in (tensor.cpu(), data, None))


def test_vgpu_tensor_placement(vgpu, second):
    for device in (1, "vgpu:1", second.device(), second):
        assert VGPUTensor([1], device).device == second.device()
    assert VGPUTensor([1], vram=second.vram).device == second.device()
    other = VirtualVRAM()
    original = vgpu.zeros(16)
    copy = VGPUTensor(original, vram=other).add_(1)
    assert (other.stats()["allocated"], original.sum().item(), copy.sum().item()) == (64, 0, 16)


def test_to_vgpu(vgpu, second):
    host, other = torch.ones(16, requires_grad=True), VirtualVRAM()
    tensor = to_vgpu(host)
    assert allocated(vgpu) == 64 and to_vgpu(tensor) is to_vgpu(tensor, vgpu.vram) is tensor
    moved = to_vgpu(tensor, vram=other)
    assert other.stats()["allocated"] == 64 and to_vgpu(host, second.vram).device == second.device()
    moved.sum().backward()
    assert host.grad.tolist() == [1.0] * 16


def test_results_follow_the_first_operand_and_the_name_follows_the_newest(vgpu):
    old = vgpu.ones(16, requires_grad=True)
    newer = VGPUDevice()
    new = torch.ones(16, device="vgpu")
    assert (allocated(vgpu), allocated(newer)) == (64, 64)
    with torch.no_grad():
        results = [old + new, old.clone(), torch.zeros_like(old), old.new_ones(16), old.int(), vgpu.ones_like(new)]
        assert (allocated(vgpu), allocated(newer)) == (64 * (1 + len(results)), 64)
        results.append(new + old)
    assert allocated(newer) == 128
    old[2:].max().backward()
    assert allocated(newer) == 128 and old.grad.sum().item() == pytest.approx(1)


def test_a_pool_is_released_with_its_last_tensor(tmp_path):
    tensor = VGPUDevice(VirtualVRAM(ram="1MiB", spill_dir=tmp_path)).ones(1, 1, 1024, 1024)
    VGPUDevice()
    gc.collect()
    result = nn.functional.conv2d(tensor, tensor[..., :3, :3])
    del tensor
    assert result.max().item() == 9 and spill_files(tmp_path)
    del result
    assert not spill_files(tmp_path)


def test_two_devices(vgpu, second):
    x = second.ones(MiB // 4)
    assert x.device.index == (x + 1).get_device() == x.new_zeros(1).device.index == 1
    assert repr(x[:1]) == "tensor([1.], device='vgpu:1')"
    assert (allocated(vgpu), allocated(second)) == (0, MiB)
    moved = x.to("vgpu:0")
    assert allocated(vgpu) == MiB and torch.equal(moved.cpu(), x.cpu())
    with torch.vgpu.device(1):
        assert torch.ones(1, device="vgpu").device == torch.ones(1).vgpu().device == second.device()
        assert (moved + 1).device == vgpu.device()
    assert torch.vgpu.current_device() == 0
