"""Torch's own database of operators and sample inputs, against the CPU."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.device.compare import assert_identical, copy_to, gradients, tensors
from vgpu import VGPUDevice, VGPUTensor
from vgpu._backend import pools

pytestmark = pytest.mark.filterwarnings("ignore")

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
OPS = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]


def full_name(op):
    return op.full_name


def samples(op):
    torch.manual_seed(0)
    needs_grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=needs_grad):
        yield (sample.input, *sample.args), sample.kwargs


def run(op, args, kwargs):
    torch.manual_seed(0)
    outputs = op(*args, **kwargs)
    return outputs, gradients(outputs, (args, kwargs))


@pytest.mark.parametrize("op", OPS, ids=full_name)
def test_values_and_gradients(op, any_vgpu):
    newer = VGPUDevice()  # so that a result made by device name alone would land in the wrong pool
    for sample in samples(op):
        expected = run(op, *copy_to("cpu", sample))
        with pools.using(any_vgpu.vram, 0):
            args, kwargs = copy_to("vgpu", sample)
        if op.name == "tensor_split":
            args = (args[0], *sample[0][1:])  # its indices must be on the CPU, as for a card
        with pools.using(None if tensors(args) else any_vgpu.vram, 0):
            actual = run(op, args, kwargs)
        if op.name in UNINITIALISED:
            assert (actual[0].shape, actual[0].stride()) == (expected[0].shape, expected[0].stride())
        else:
            assert_identical(actual, expected)
        if tensors(args) or "device" in kwargs:
            for tensor in tensors(actual):
                assert isinstance(tensor, VGPUTensor)
                assert pools.holds(any_vgpu.vram, tensor)
    assert any_vgpu.vram._handle.stats()["scratch"] == 0
    del newer
