"""These tests use whichever name the process has. test_on_cards.py runs them again under the other."""

import pytest

from vgpu import VGPUDevice
from vram import VirtualVRAM


@pytest.fixture
def facade():
    """The budget is under one frame, so whatever is not pinned is evicted after every op."""
    return VGPUDevice(VirtualVRAM("1GiB", ram=1))


@pytest.fixture
def device(facade):
    return facade.device()
