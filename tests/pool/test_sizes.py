import numpy as np
import pytest

from tests.helpers import GiB, KiB, MiB
from vram import VirtualVRAM


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("4GiB", 4 * GiB),
        ("4 GB", 4 * 10**9),
        ("4gb", 4 * 10**9),
        ("4Gi", 4 * GiB),
        ("512m", 512 * MiB),
        ("1.5G", 3 * GiB // 2),
        (".5 k", 512),
        ("0.1GB", 10**8),
        (" 2\N{NO-BREAK SPACE}TiB\n", 2048 * GiB),
        ("64KiB", 64 * KiB),
        ("4096", 4096),
        ("100 B", 100),
        ("100 bytes", 100),
        (4096, 4096),
        (8e9, 8 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_sizes_as_people_type_them(typed, nbytes):
    vram = VirtualVRAM(typed, ram=typed)
    assert (vram.size, vram.ram) == (nbytes, nbytes)


@pytest.mark.parametrize(
    "typed",
    ["", "GiB", "lots", "4 XB", "-1G", "1,5G", "4GiB4", "1.5", "4 G B", "9" * 5000, "9999999P", "0", 0, -1, 1.5],
)
@pytest.mark.parametrize("name", ["size", "ram"])
def test_bad_size_names_the_argument(name, typed):
    with pytest.raises(ValueError, match=f"^{name} must be") as caught:
        VirtualVRAM(**{name: typed})
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("typed", [float("nan"), float("inf"), 2**63])
def test_numbers_that_are_no_size(typed):
    with pytest.raises(ValueError, match="size must be"):
        VirtualVRAM(typed)


@pytest.mark.parametrize("typed", [True, None, b"4G", [4]])
def test_other_types_get_examples(typed):
    with pytest.raises(TypeError, match="'4GiB'"):
        VirtualVRAM(typed)
