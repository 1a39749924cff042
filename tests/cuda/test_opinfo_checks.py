"""The checks behind the OpInfo counts, given wrong answers."""

import copy

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.cuda.opinfo_checks import check_listed, check_unlisted

pytestmark = pytest.mark.filterwarnings("ignore")


def spoiled(name, spoil):
    """The entry, with `spoil` applied to what it gives on a card."""
    entry = copy.copy(next(op for op in op_db if op.full_name == name))
    right = entry.op
    entry.op = lambda x, *args, **kwargs: (spoil if x.is_cuda else torch.positive)(right(x, *args, **kwargs))
    return entry


FAULTS = {
    "nan": lambda y: y * torch.nan,
    "infinite": lambda y: y * torch.inf,
    "zero": lambda y: y * 0,
    "inexact": lambda y: y * 1.1,
    "wide": lambda y: y.double(),
    "on_the_cpu": lambda y: y.cpu(),
    "gradient": lambda y: y + (y - y.detach()) * 4,
}


@pytest.mark.parametrize(
    ("name", "dtype"), [("cdist", torch.float32), ("addbmm", torch.half), ("fft.hfft", torch.half)]
)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_wrong_result_fails(name, dtype, fault):
    check_listed(spoiled(name, torch.positive), dtype)
    with pytest.raises(AssertionError):
        check_listed(spoiled(name, fault), dtype)


def test_random_values_may_be_anything_but_nan():
    check_listed(spoiled("nn.functional.dropout", FAULTS["inexact"]), torch.float32)
    with pytest.raises(AssertionError, match="NaN"):
        check_listed(spoiled("nn.functional.dropout", FAULTS["nan"]), torch.float32)


@pytest.mark.parametrize(
    "error",
    [AttributeError("dtype"), RuntimeError("shape mismatch"), NotImplementedError("vgpu does not support float")],
)
def test_a_fault_is_no_refusal(error):
    def fail(_):
        raise error

    with pytest.raises(AssertionError, match="another reason"):
        check_unlisted(spoiled("abs", fail), torch.float32)
