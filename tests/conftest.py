import gc
import sys

import pytest


@pytest.fixture(autouse=True)
def no_collection_by_chance():
    """An earlier test's garbage may hold tensors, and collecting it would move the counters in mid-test."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def no_search_for_torchs_test_case(monkeypatch):
    """OpInfo walks the stack for one at each call, and scans all modules for each frame that has no source file."""
    for name in ("torch.testing._internal.common_utils", "torch.testing._internal.opinfo.core"):
        if name in sys.modules:
            monkeypatch.setattr(sys.modules[name], "extract_test_fn", lambda: None, raising=False)
