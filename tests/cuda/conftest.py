"""A process has one device type, so these tests run in a pytest of their own: see scripts/test."""

import os

import pytest

HAS_CARDS = "VGPU_MACHINE" in os.environ


class _Elsewhere(pytest.Module):
    def collect(self):
        pytest.skip("needs two cards: pytest --vgpu-gpus 2 tests/cuda")


def pytest_pycollect_makemodule(module_path, parent):
    return None if HAS_CARDS else _Elsewhere.from_parent(parent, path=module_path)
