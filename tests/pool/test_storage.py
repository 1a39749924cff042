import numpy as np
import pytest

from tests.helpers import MiB
from vram import OutOfMemoryError, VirtualVRAM

CUBE = np.arange(120.0).reshape(4, 5, 6)
LARGE = np.arange(3_000_000, dtype=np.int32).reshape(3, 1000, 1000)
ARRAYS = {
    "contiguous": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "reversed_and_stepped": CUBE[::-1, ::2, 1:],
    "broadcast": np.broadcast_to(CUBE[0, 0], (7, 6)),
    "zero_dimensional": np.array(2.5),
    "scalar": np.float16(2.5),
    "empty": np.empty((0, 3), np.int8),
    "big_endian": CUBE.astype(">f4"),
    "bool": CUBE > 7,
    "complex": CUBE * 1j,
    "dates": np.array(["2020-01-01", "1999-12-31"], "datetime64[D]"),
    "text": np.array(["a", "bcd"]),
    "records": np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f8", 2)]),
    "large_rows": LARGE[::-1],
    "large_transposed": LARGE.T,
    "large_elements": np.array([b"x" * 3 * MiB, b"y"]),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_round_trip_through_the_disk(array):
    storage = VirtualVRAM(ram=1).storage
    storage.store_tensor("it", array)
    np.testing.assert_array_equal(storage.load_tensor("it"), array, strict=True)


def test_ids_copies_and_deletion():
    vram, array = VirtualVRAM(), np.zeros(16)
    storage = vram.storage
    storage.store_tensor("a", array)
    storage.store_tensor(7, array)
    array += 1
    storage.load_tensor("a")[:] = 2
    assert not storage.load_tensor("a").any()
    storage.store_tensor("a", array[:8])
    assert (storage.list_tensors(), list(storage), len(storage)) == (["a", 7], ["a", 7], 2)
    assert vram.stats()["allocated"] == 24 * 8
    storage.delete_tensor(7)
    assert "a" in storage and 7 not in storage
    assert vram.stats()["allocated"] == 8 * 8
    for missing in (storage.load_tensor, storage.delete_tensor):
        with pytest.raises(KeyError, match="no tensor is stored as 7"):
            missing(7)


def test_a_failed_replacement_keeps_the_old_array():
    storage = VirtualVRAM("1MiB").storage
    storage.store_tensor("it", CUBE)
    with pytest.raises(OutOfMemoryError):
        storage.store_tensor("it", LARGE)
    np.testing.assert_array_equal(storage.load_tensor("it"), CUBE)


@pytest.mark.parametrize("value", [[1, 2], np.array([object()]), np.ma.array([1], mask=[True])])
def test_what_would_not_come_back_whole_is_refused(value):
    with pytest.raises(TypeError, match="convert it"):
        VirtualVRAM().storage.store_tensor("it", value)


def test_an_array_larger_than_the_budget_stays_within_it():
    vram = VirtualVRAM(ram="8MiB")
    vram.storage.store_tensor("it", LARGE)
    np.testing.assert_array_equal(vram.storage.load_tensor("it"), LARGE)
    assert vram.stats()["peak_resident"] <= 8 * MiB
