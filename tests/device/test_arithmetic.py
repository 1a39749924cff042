"""The bridge does plain arithmetic on small tensors itself. Nothing may show that, on either side of its limits."""

import itertools
import math

import pytest
import torch

from tests.device.compare import assert_identical, copy_to

NAMES = ["add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"]
FLOATS = [0.0, -0.0, 0.1, -3.0, 1e-45, 5e-324, 3e38, 1e308, math.inf, -math.inf]
INTEGERS = [0, 1, -7, 2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)]


def outcome(name, left, right, **options):
    try:
        result = getattr(left, name)(right, **options)
    except RuntimeError as error:
        return str(error)
    return result, left, result.stride(), result is left, left._version


def check(name, *operands, **options):
    on_device, on_host = (outcome(name, *copy_to(device, operands), **options) for device in ("vgpu", "cpu"))
    assert_identical(on_device, on_host)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_extreme_values(any_vgpu, name, dtype):
    values = torch.tensor(FLOATS if dtype.is_floating_point else INTEGERS, dtype=dtype)
    check(name, *torch.cartesian_prod(values, values).T.contiguous())
    if dtype.is_floating_point:
        nans = torch.tensor([math.nan, -math.nan], dtype=dtype)
        check(name, *torch.cartesian_prod(values, nans).T.contiguous())
        check(name, *torch.cartesian_prod(nans, nans).T.repeat(1, 9))
    for number in [*FLOATS, *INTEGERS, math.nan, -math.nan, 2**63, True, 1j]:
        check(name, values, number)


@pytest.mark.parametrize("name", NAMES)
def test_layouts(vgpu, name):
    data = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    layouts = [((2, 1, 3), strides) for strides in [(3, 3, 1), (3, 1, 1), (3, 9, 1), (1, 2, 2), (0, 0, 1)]]
    layouts += [((), ()), ((1, 1), (1, 1)), ((0,), (1,)), ((3,), (1,)), ((512,), (1,)), ((513,), (1,))]
    for first, second in itertools.product(layouts, repeat=2):
        check(name, data.as_strided(*first, 5), data.as_strided(*second, 900))
    for layout in layouts:
        check(name, data.as_strided(*layout, 5), 0.3)
    check(name, data[:6], data[6:12].double())
    check(name, torch._neg_view(data[:6]), data[6:12])


@pytest.mark.parametrize("alpha", [1, 1.0, True, -1, 0.3])
def test_factors(vgpu, alpha):
    for name, dtype in itertools.product(["add", "sub_"], [torch.float32, torch.int64]):
        check(name, torch.arange(6, dtype=dtype), torch.full((6,), 7, dtype=dtype), alpha=alpha)


def test_operands_in_one_storage(vgpu):
    x = torch.arange(6.0, device="vgpu")
    assert (x[:3] + x[3:]).tolist() == [3, 5, 7] and x.mul_(x).tolist() == [0, 1, 4, 9, 16, 25]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    x.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="resized or freed"):
        x + 1
