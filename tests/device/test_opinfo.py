"""Torch's own database of operators and sample inputs, against the CPU."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from tests.device.compare import assert_identical, copy_to, gradients, seed, tensors
from vgpu import VGPUDevice, VGPUTensor
from vgpu._backend import pools
from vram import VirtualVRAM

pytestmark = pytest.mark.filterwarnings("ignore")

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Written in Python, and so free to make its result by device name.
NAMES_THE_DEVICE = {"nn.functional.linear_cross_entropy"}

# The jiterator entries are CUDA source code, which does not run on the CPU either.
OPS = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")]


def full_name(op):
    return op.full_name


def samples(op, dtype=torch.float32, *, needs_grad=False, in_place=False):
    seed()
    needs_grad = needs_grad and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in op.sample_inputs("cpu", dtype, requires_grad=needs_grad, set_seed=False):
        if op.name == "linalg.lstsq" and sample.kwargs.get("driver") in (None, "gelsy"):
            continue  # gives other values each time on the CPU too
        if in_place and sample.broadcasts_input:
            continue
        yield (sample.input, *sample.args), sample.kwargs


def on_device(op, sample):
    args, kwargs = copy_to("vgpu", sample)
    if op.name == "tensor_split":  # its indices must be on the CPU, as for a card
        args = (args[0], *sample[0][1:])
    return args, kwargs


def run(function, args, kwargs):
    seed()
    outputs = function(*args, **kwargs)
    return outputs, gradients(outputs, (args, kwargs))


@pytest.mark.parametrize("op", OPS, ids=full_name)
@pytest.mark.slow
def test_values_and_gradients(op, any_vgpu):
    VGPUDevice()  # a result made by device name alone would land in this newer pool
    for sample in samples(op, needs_grad=True):
        expected = run(op, *copy_to("cpu", sample))
        with pools.using(any_vgpu.vram, 0):
            args, kwargs = on_device(op, sample)
        with pools.using(None if tensors(args) else any_vgpu.vram, 0):
            actual = run(op, args, kwargs)
        if op.name in UNINITIALISED:
            assert (actual[0].shape, actual[0].stride()) == (expected[0].shape, expected[0].stride())
        else:
            assert_identical(actual, expected)
        for tensor in tensors(actual) if tensors(args) or "device" in kwargs else []:
            assert isinstance(tensor, VGPUTensor)
            assert pools.holds(any_vgpu.vram, tensor) or op.name in NAMES_THE_DEVICE
    assert any_vgpu.vram._handle.stats()["scratch"] == 0


def in_place(op, args, kwargs):
    op.inplace_variant(*args, **kwargs)
    return args


def into_empty_out(op, args, kwargs):
    out = tree_map_only(torch.Tensor, lambda result: result.new_empty(0), op(*args, **kwargs))
    op(*args, **kwargs, out=out)
    return out


@pytest.mark.parametrize(
    ("op", "variant"),
    [
        pytest.param(op, variant, id=f"{op.full_name}-{variant.__name__}")
        for op in OPS
        for variant, exists in ((in_place, op.inplace_variant), (into_empty_out, op.supports_out))
        if exists and op.name not in UNINITIALISED and not op.name.startswith("resize")
    ],
)
def test_writing_variants_through_the_disk(op, variant):
    VGPUDevice(VirtualVRAM(ram=1))

    def outcome(args, kwargs):
        seed()
        try:
            return variant(op, args, kwargs)
        except (RuntimeError, TypeError, ValueError) as error:  # such as a result of another dtype than `self`
            return type(error)

    for dtype in op.supported_dtypes("cpu") & {torch.float32, torch.complex64, torch.int64}:
        for sample in itertools.islice(samples(op, dtype, in_place=variant is in_place), 4):
            assert_identical(outcome(*on_device(op, sample)), outcome(*copy_to("cpu", sample)))


@pytest.mark.parametrize("name", ["bartlett", "blackman", "hamming", "hann", "kaiser"])
def test_windows_which_opinfo_lacks(any_vgpu, name):
    window = getattr(torch, f"{name}_window")
    assert window(9, device="vgpu").is_vgpu
    assert_identical(window(9, device="vgpu"), window(9))
