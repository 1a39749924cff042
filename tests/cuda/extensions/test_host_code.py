"""Launches in C++, and the runtime's calls. Each function of host_code.cu returns what it saw."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests.cuda.extensions.common import host_code, pointer, warned, zeros

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

INVALID_VALUE = 1


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return host_code(tmp_path_factory.mktemp("host_code"), Path(__file__).with_name("host_code.cu").read_text())


def test_each_way_to_write_a_launch(library):
    assert library.launches(pointer(out := zeros(14))) == 0
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14]


def test_the_host_and_the_device_each_take_their_side_of_cuda_arch(library):
    assert (library.sides(pointer(out := zeros(1))), out.item()) == (2, 1)


def test_constant_and_device_variables(library):
    assert library.symbols(pointer(out := zeros(4))) == 4
    assert out.tolist() == [11, 22, 33, 44]


def test_each_file_has_its_own_device_functions_and_variables(tmp_path):
    source = """
        __constant__ int factor = N;
        __device__ int offsets[] = {10 * N};
        __device__ int scaled(int x) { return N * x * factor + offsets[0]; }
        static __global__ void k(int* out) { *out = scaled(100); }
        extern "C" int runN(int* out) { k<<<1, 1>>>(out); return cudaDeviceSynchronize(); }
    """
    library, out = host_code(tmp_path, *(source.replace("N", digit) for digit in "12")), zeros(2)
    assert library.run1(pointer(out)) == library.run2(pointer(out[1:])) == 0
    assert out.tolist() == [110, 420]


BAD_SIZE = 9 if torch.version.cuda.startswith("12") else INVALID_VALUE


@pytest.mark.parametrize(
    ("grid", "block", "shared", "allowed", "code"),
    [
        ((1, 65535, 1), (1, 1, 1), 0, -1, 0),
        ((1, 1, 1), (32, 8, 1), 48 << 10, -1, 0),
        ((0, 1, 1), (1, 1, 1), 0, -1, BAD_SIZE),
        ((1, 65536, 1), (1, 1, 1), 0, -1, BAD_SIZE),
        ((1, 1, 1), (32, 33, 1), 0, -1, BAD_SIZE),
        ((1, 1, 1), (1, 1, 65), 0, -1, BAD_SIZE),
        ((1, 1, 1), (512, 1, 1), 0, -1, INVALID_VALUE),  # past its __launch_bounds__
        ((1, 1, 1), (1, 1, 1), (48 << 10) + 1, -1, INVALID_VALUE),
        ((1, 1, 1), (1, 1, 1), 100 << 10, 100 << 10, 0),
        ((1, 1, 1), (1, 1, 1), 0, 300 << 10, INVALID_VALUE),
    ],
)
def test_a_cards_limits(library, grid, block, shared, allowed, code):
    assert library.configured(*grid, *block, shared, allowed, pointer(ran := zeros(1))) == code
    assert ran.item() == (code == 0)


def test_an_error_that_the_extension_ignores_is_raised(library):
    with pytest.raises(torch.AcceleratorError, match=r"invalid (configuration )?argument"):
        library.unchecked()
        zeros(1) + 1


def test_memory_streams_and_events(library):
    """Its streams are blocking ones, which need no wait for the default stream."""
    before = torch.cuda.memory_allocated()
    with warned() as texts:
        assert library.runtime_calls() == 0
    assert texts == [] and torch.cuda.memory_allocated() == before


def test_bad_calls_give_a_cards_codes(library):
    library.bad_calls(codes := (ctypes.c_int * 7)())
    assert list(codes) == [2, INVALID_VALUE, 101, INVALID_VALUE, INVALID_VALUE, 400, 720]


def test_properties_are_torchs(library):
    library.properties(name := ctypes.create_string_buffer(256), numbers := (ctypes.c_size_t * 5)())
    card = torch.cuda.get_device_properties()
    assert name.value.decode() == card.name
    assert list(numbers) == [
        card.total_memory,
        card.major,
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        64,
    ]


def test_a_grids_barrier(library):
    assert library.cooperative(pointer(values := zeros(2, 6 * 32))) == 0
    assert values[1].tolist() == list(range(6 * 32))[::-1]


def test_cubs_device_primitives(library):
    keys = torch.randn(1000).round(decimals=1).cuda()
    values, order, sums, ordered = (
        torch.arange(1000, dtype=torch.int32, device="cuda"),
        zeros(1000),
        zeros(1001),
        keys * 0,
    )
    assert library.sort_and_scan(*map(pointer, (keys, ordered, values, order, sums)), 1000) == 0
    expected = keys.cpu().sort(stable=True)
    assert torch.equal(ordered.cpu(), expected.values) and order.tolist() == expected.indices.tolist()
    assert sums.tolist() == [*values.cumsum(0).tolist(), 999]


def test_cubs_block_primitives(library):
    values, out = torch.randint(100, (350,), dtype=torch.int32, device="cuda"), zeros(353)
    assert library.block_primitives(pointer(values), pointer(out), 350) == 0
    assert out.tolist() == [*(values.cumsum(0) - values).tolist(), values.sum(), values.sum(), values[:160:4].max()]
