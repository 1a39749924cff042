"""Torch's own database of operators, held to what it says of CUDA.

Each dtype gets a few samples, spread over those that there are. For time, listed ops run in three dtypes unless
VGPU_ALL_DTYPES=1, but for those that the CPU lacks. VGPU_ALL_SAMPLES=1 runs every sample.
"""

import itertools
import os
import re

import pytest
import torch
from torch.testing._internal.common_dtype import all_types_and_complex_and
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda.opinfo_exceptions import ERROR_INPUTS, LISTED, UNLISTED
from tests.device.compare import copy_to, seed, tensors
from vgpu._cuda.widening import SLOW_HALVES

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = all_types_and_complex_and(torch.half, torch.bfloat16, torch.bool, torch.chalf)  # as in torch's test_dtypes
WIDER = {torch.half: torch.float32, torch.bfloat16: torch.float32, torch.chalf: torch.cfloat, torch.bool: torch.uint8}
TOLERANCE = {torch.half: 2e-2, torch.chalf: 2e-2, torch.bfloat16: 1e-1, torch.float32: 1e-4, torch.cfloat: 1e-4}

# Their values are random or not set. Shapes and dtypes are still compared.
ARBITRARY = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential$|geometric|rrelu|"
    r"fractional_max|_lowrank|resize|multi_head_attention"
)


def full_name(op):
    return op.full_name


def short(dtype):
    return str(dtype).removeprefix("torch.")


def samples(op, dtype, needs_grad):
    seed()
    for sample in op.sample_inputs("cuda:0", dtype, requires_grad=needs_grad, set_seed=False):
        yield (sample.input, *sample.args), sample.kwargs


def some(items, dtype):
    if os.environ.get("VGPU_ALL_SAMPLES"):
        return items
    items = list(itertools.islice(items, 60 if dtype == torch.float32 else 6))
    return items[:: -max(len(items) // (6 if dtype == torch.float32 else 2), 1)]


def squared(values):
    return (
        (values.real.double().square() + values.imag.double().square()) if values.is_complex() else values.double() ** 2
    )


def run(op, args, kwargs):
    outputs = op(*args, **kwargs)
    # A function of the magnitudes, since a sign or phase may be arbitrary.
    sums = [squared(output.to_dense()).log1p().sum() for output in tensors(outputs) if output.requires_grad]
    inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
    return outputs, torch.autograd.grad(sum(sums), inputs, allow_unused=True) if sums and inputs else ()


def on_host(sample, dtype, wide):
    def move(tensor):
        moved = copy_to("cpu", tensor)
        return moved.detach().to(wide).requires_grad_(tensor.requires_grad) if tensor.dtype == dtype != wide else moved

    args, kwargs = tree_map_only(torch.Tensor, move, sample, is_leaf=lambda node: isinstance(node, torch.Size))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    if kwargs.get("dtype") == dtype:
        kwargs["dtype"] = wide
    return [("cpu" if isinstance(a, str | torch.device) and "cuda" in str(a) else a) for a in args], kwargs


def reference(op, sample, dtype):
    """The CPU's results, in a wider dtype where it lacks this one."""
    # The CPU rounds each matrix, or coordinate.
    if (op.name == "addbmm" and dtype in SLOW_HALVES) or ("grid_sample" in op.name and dtype in WIDER):
        return run(op, *on_host(sample, dtype, WIDER[dtype])), True
    try:
        return run(op, *on_host(sample, dtype, dtype)), False
    except (RuntimeError, TypeError):
        return run(op, *on_host(sample, dtype, WIDER.get(dtype, torch.double))), True


def assert_agree(actual, expected, dtype, widened, values):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert not values or got == wanted or got == pytest.approx(wanted, nan_ok=True)
            continue
        assert (got.shape, got.layout) == (wanted.shape, wanted.layout)
        assert widened or got.dtype == wanted.dtype or (got.dtype, got.size(-1)) == (torch.float32, 1)  # statistics
        if values and wanted.numel():
            got, wanted = got.detach().cpu().to_dense(), wanted.detach().to_dense().to(got.dtype)
            got, wanted = (t.to(WIDER.get(t.dtype, t.dtype)) for t in (got, wanted))
            tolerance, scale = TOLERANCE.get(dtype, 1e-7), 1
            if dtype in WIDER and (wanted.is_floating_point() or wanted.is_complex()):
                overflows = ~(got.isfinite() & wanted.isfinite()) & widened  # of a step on the way to a gradient
                got, wanted = got.masked_fill(overflows, 0), wanted.masked_fill(overflows, 0)
                scale = wanted.abs().nan_to_num(0, 0, 0).max().item()
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance * max(scale, 1), equal_nan=True)


def lacks_reference(op, dtype, kwargs):
    """The CPU cannot do these at all. test_attention.py and test_kernels.py check their values."""
    return (
        op.name.endswith(("_flash_attention_forward", "_efficient_attention_forward"))
        or op.name.startswith("jiterator")
        or kwargs.get("dropout_p")
        or kwargs.get("pivot") is False
        or (op.name in ("nansum", "nanmean") and dtype.is_complex)
    )


def check_listed(op, dtype):
    needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    for sample in some(samples(op, dtype, needs_grad), dtype):
        if lacks_reference(op, dtype, sample[1]):
            outputs, gradients = run(op, *sample)
            assert all(tensor.is_cuda for tensor in [tensors(outputs)[0], *tensors(gradients)])
            continue
        expected, widened = reference(op, sample, dtype)
        assert_agree(run(op, *sample), expected, dtype, widened, values=not ARBITRARY.search(op.full_name))


def check_unlisted(op, dtype):
    try:
        for args, kwargs in samples(op, dtype, dtype.is_floating_point or dtype.is_complex):
            op(*args, **kwargs)
    except Exception:
        return
    raise AssertionError("every sample ran")


def failures(check, op, dtypes):
    found = {}
    for dtype in dtypes:
        try:
            check(op, dtype)
        except Exception as error:
            found[short(dtype)] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return found


def assert_only_known(found, known, op):
    new = [f"{dtype}: {text}" for dtype, text in found.items() if not re.fullmatch(known.get(op.full_name, ""), dtype)]
    assert not new, "\n".join(new)


@pytest.mark.parametrize("op", op_db, ids=full_name)
def test_listed_dtypes_run_and_agree_with_the_cpu(op, record_property):
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cuda")]
    if not os.environ.get("VGPU_ALL_DTYPES"):
        usual = op.supported_dtypes("cpu") - {torch.float32, torch.half, torch.int64}
        dtypes = [dtype for dtype in dtypes if dtype not in usual][: 3 if op.name.startswith("jiterator") else None]
    found = failures(check_listed, op, dtypes)
    record_property("listed", (len(dtypes), len(found)))
    assert_only_known(found, LISTED, op)


@pytest.mark.parametrize("op", op_db, ids=full_name)
def test_unlisted_dtypes_are_refused(op, record_property):
    # Torch does not hold its tables to being complete for complex32.
    dtypes = [dtype for dtype in DTYPES if dtype not in {*op.supported_dtypes("cuda"), torch.chalf}]
    found = failures(check_unlisted, op, dtypes)
    record_property("unlisted", (len(dtypes), len(found)))
    assert_only_known(found, UNLISTED, op)


@pytest.mark.parametrize("op", [op for op in op_db if op.error_inputs_func], ids=full_name)
def test_error_inputs_raise(op, record_property):
    cases, found = list(op.error_inputs("cuda:0")), []
    for case in cases:
        sample = case.sample_input
        try:
            op(sample.input, *sample.args, **sample.kwargs)
            found.append(f"{case.error_regex}: nothing was raised")
        except Exception as error:
            if not (isinstance(error, case.error_type) and re.search(case.error_regex, str(error))):
                found.append(f"{case.error_regex}: got {type(error).__name__}: {str(error)[:200]}")
    record_property("errors", (len(cases), len(found)))
    assert len(found) <= ERROR_INPUTS.get(op.full_name, 0), "\n".join(found)
