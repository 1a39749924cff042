"""Torch's own database of operators, held to what it says of CUDA.

Each dtype gets a few samples, spread over those that there are. VGPU_ALL_SAMPLES=1 runs every sample.
"""

import re

import pytest
import torch
from torch.testing._internal.common_dtype import all_types_and_complex_and
from torch.testing._internal.common_methods_invocations import op_db

from tests.cuda.opinfo_checks import check_listed, check_unlisted
from tests.cuda.opinfo_exceptions import ERROR_INPUTS, LISTED, UNLISTED
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

IS_COUNTED = torch.__version__.startswith("2.13.")  # there, an exception that passes is a failure too
DTYPES = all_types_and_complex_and(torch.half, torch.bfloat16, torch.bool, torch.chalf)  # as in torch's test_dtypes


def full_name(op):
    return op.full_name


def short(dtype):
    return str(dtype).removeprefix("torch.")


def listed(op):
    return [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cuda")]


def unlisted(op):
    """Torch does not hold its tables to being complete for complex32."""
    return [dtype for dtype in DTYPES if dtype not in {*op.supported_dtypes("cuda"), torch.chalf}]


def excepted(op, dtypes, exceptions):
    return {short(dtype) for dtype in dtypes if re.fullmatch(exceptions.get(op.full_name, ""), short(dtype))}


def assert_only_exceptions_fail(check, op, dtypes, exceptions):
    found = {}
    for dtype in dtypes:
        try:
            check(op, dtype)
        except Exception as error:
            found[short(dtype)] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    known = excepted(op, dtypes, exceptions)
    assert found.keys() == known if IS_COUNTED else found.keys() <= known, found


@pytest.mark.parametrize("op", op_db, ids=full_name)
def test_listed_dtypes_run_and_agree_with_the_cpu(op):
    assert_only_exceptions_fail(check_listed, op, listed(op), LISTED)


@pytest.mark.parametrize("op", op_db, ids=full_name)
def test_unlisted_dtypes_are_refused(op):
    assert_only_exceptions_fail(check_unlisted, op, unlisted(op), UNLISTED)


@pytest.mark.parametrize("op", [op for op in op_db if op.error_inputs_func], ids=full_name)
def test_error_inputs_raise(op):
    found = []
    for case in op.error_inputs("cuda:0"):
        sample = case.sample_input
        try:
            op(sample.input, *sample.args, **sample.kwargs)
            found.append(f"{case.error_regex}: nothing was raised")
        except Exception as error:
            if not (isinstance(error, case.error_type) and re.search(case.error_regex, str(error))):
                found.append(f"{case.error_regex}: got {type(error).__name__}: {str(error)[:200]}")
    known = ERROR_INPUTS.get(op.full_name, 0)
    assert len(found) == known if IS_COUNTED else len(found) <= known, "\n".join(found)


@pytest.mark.skipif(not IS_COUNTED, reason="the manual counts torch 2.13's entries")
def test_the_manuals_counts():
    counts = [
        (sum(len(dtypes(op)) for op in op_db), sum(len(excepted(op, dtypes(op), exceptions)) for op in op_db))
        for dtypes, exceptions in ((listed, LISTED), (unlisted, UNLISTED))
    ]
    cases = sum(len(list(op.error_inputs("cuda:0"))) for op in op_db if op.error_inputs_func)
    counts.append((cases, sum(ERROR_INPUTS.values())))
    shown = re.findall(r"\| ([\d,]+ of [\d,]+) \(", (ROOT / "docs/validation.md").read_text())
    assert shown == [f"{total - failed:,} of {total:,}" for total, failed in counts]
