import pytest

from vgpu import VGPUDevice
from vram import VirtualVRAM


@pytest.fixture
def vgpu():
    return VGPUDevice(VirtualVRAM("2GiB"))


@pytest.fixture
def second():
    return VGPUDevice(VirtualVRAM("1GiB"), device_index=1)


@pytest.fixture(params=["in_ram", "on_disk"])
def any_vgpu(request):
    """On disk, the budget is under one frame, so every tensor is evicted after every op."""
    return VGPUDevice(VirtualVRAM("8GiB", ram=1 if request.param == "on_disk" else "8GiB"))
