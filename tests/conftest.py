import gc

import pytest


@pytest.fixture(autouse=True)
def no_collection_by_chance():
    """An earlier test's garbage may hold tensors, and collecting it would move the counters in mid-test."""
    gc.disable()
    yield
    gc.enable()
