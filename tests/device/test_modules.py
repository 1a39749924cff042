"""Torch's own database of modules, and the recurrent layers that the device builds itself, against the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing._internal.common_modules import module_db

from tests.device.compare import assert_identical, copy_to, gradients, seed

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES_PER_MODULE = 8


def compare(module, inputs):
    def run(device):
        moved, (args, kwargs) = copy.deepcopy(module).to(device), copy_to(device, inputs)
        if hasattr(moved, "_random_samples"):  # a plain attribute in the samples of fractional pooling
            moved._random_samples = module._random_samples.to(device, torch.float32)
        seed()
        outputs = moved(*args, **kwargs)
        return outputs, gradients(outputs, (args, kwargs, list(moved.parameters()))), list(moved.buffers())

    assert_identical(run("vgpu"), run("cpu"))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
@pytest.mark.slow
def test_module_info(any_vgpu, info, training):
    seed()
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    for sample in samples[:: -(-len(samples) // SAMPLES_PER_MODULE)]:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        inputs = sample.forward_input.args, sample.forward_input.kwargs
        if info.is_lazy:
            module(*inputs[0], **inputs[1])
        for part in module.modules():  # a card's dropout rounds differently too
            if isinstance(part, nn.Dropout):
                part.p = 0.0
            elif isinstance(part, nn.MultiheadAttention):
                part.dropout = 0.0
        compare(module, inputs)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"bias": False, "batch_first": True}),
        (nn.LSTM, {"proj_size": 5}),
        (nn.LSTM, {"proj_size": 5, "bias": False}),
        (nn.GRU, {"batch_first": True}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(any_vgpu, kind, options, dtype, packed):
    seed()
    layers = kind(11, 19, num_layers=2, bidirectional=True, dtype=dtype, **options)
    x = torch.randn(4, 6, 11, dtype=dtype)
    x = pack_sequence([row[:n] for row, n in zip(x, (3, 6, 1, 3), strict=True)], enforce_sorted=False) if packed else x
    (x.data if packed else x).requires_grad_()
    compare(layers, ((x,), {}))
    with torch.inference_mode():
        compare(layers, ((x,), {}))


def test_recurrent_dropout_is_between_layers_and_only_in_training(vgpu):
    layers, x = nn.GRU(4, 4, num_layers=2, dropout=0.5).vgpu(), vgpu.ones(5, 3, 4)
    (first, first_state), (again, again_state) = layers(x), layers(x)
    assert first.count_nonzero() == first.numel() and not torch.equal(first, again)
    assert torch.equal(first_state[0], again_state[0])
    assert torch.equal(layers.eval()(x)[0], layers(x)[0])


def test_cells_refuse_a_state_that_would_broadcast(vgpu):
    with pytest.raises(RuntimeError, match="batch size 3 doesn't match hidden1 batch size 1"):
        nn.LSTMCell(2, 2).vgpu()(vgpu.ones(3, 2), (vgpu.ones(3, 2), vgpu.ones(1, 2)))
