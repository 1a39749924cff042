import json
import os

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fast(monkeypatch):
    """What is built from now on has no checks."""
    monkeypatch.setenv("VGPU_MACHINE", json.dumps(json.loads(os.environ["VGPU_MACHINE"]) | {"kernel_check": False}))


@pytest.fixture(params=["checked", "fast"])
def both_modes(request):
    if request.param == "fast":
        request.getfixturevalue("fast")
