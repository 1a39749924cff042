"""What torch programs expect of any device."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.device.compare import assert_identical
from tests.helpers import GiB, MiB
from vgpu import VGPUTensor


def test_moves_are_copies(any_vgpu):
    host = torch.zeros(2)
    x = host.vgpu()
    host += 1
    x.cpu().add_(1)
    assert x.tolist() == [0, 0] and x.to("vgpu") is x.vgpu() is x
    assert x.is_vgpu and not host.is_vgpu and not x.is_cpu and not x.is_cuda
    assert repr(x) == "tensor([0., 0.], device='vgpu:0')"
    assert torch.empty(3, 2, dtype=torch.half).copy_(x + 2).tolist() == [[2, 2]] * 3
    assert x.to("cpu", non_blocking=True).tolist() == x.numpy(force=True).tolist() == [0, 0]


def test_device_context(vgpu):
    with torch.device("vgpu"):
        layer, x = nn.Linear(2, 2), torch.ones(2)
    assert layer.weight.device == layer(x).device == vgpu.device()


def test_module_move_keeps_parameters_and_their_ties(vgpu):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    weight = model[1].weight = model[0].weight
    model(torch.randn(3, 2)).sum().backward()
    for device in ("vgpu", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert {t.device.type for t in (weight, weight.grad, model[2].running_mean)} == {device}
    assert model.vgpu()[0].weight.is_vgpu


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (name, {})
        for name in [
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "LBFGS",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
        ]
    ]
    + [(name, {mode: True}) for name in ("SGD", "Adam", "AdamW") for mode in ("maximize", "foreach", "fused")],
    ids=str,
)
def test_optimizers(any_vgpu, name, options):
    def train(device):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(9, 33), nn.Linear(33, 1)).to(device), torch.randn(4, 9).to(device)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return list(model.parameters())

    assert_identical(train("vgpu"), train("cpu"))


def test_an_optimizer_step_holds_no_copy_of_all_parameters(vgpu):
    parameters = [vgpu.ones(MiB // 4, requires_grad=True) for _ in range(16)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(parameters).step()
    assert vgpu.vram.stats()["peak_allocated"] <= (4 * 16 + 3) * MiB


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_has_cudas_policy(vgpu, low):
    layer, x = nn.Linear(4, 4).vgpu(), vgpu.ones(2, 4)
    with torch.autocast("vgpu", dtype=low):
        y = layer(x)
        lowered = [y, y.relu(), x @ x.T, F.conv1d(x[None], x[None]), nn.LSTM(4, 4).vgpu()(x)[0], y.sum(dtype=low)]
        widened = [y.softmax(0), y.sum(), y.exp(), F.layer_norm(y, (4,)), y.norm(), torch.addcmul(y, y, x)]
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32 and x.long().sum().dtype == torch.int64
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert {t.dtype for t in lowered} == {low} and {t.dtype for t in widened} == {torch.float32}
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_cpu_autocast_does_not_reach_into_kernels(vgpu):
    x = vgpu.randn(1, 4, 8, dtype=torch.float32)
    expected = torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"), F.conv1d(x, x)
    with torch.autocast("cpu"):
        assert_identical((torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"), F.conv1d(x, x)), expected)


def test_grad_scaler_skips_an_overflow(vgpu):
    weight = nn.Parameter(vgpu.ones(2))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5), torch.amp.GradScaler("vgpu", init_scale=8.0)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [0.5, 0.5] and scaler.get_scale() == 4.0


def test_each_device_has_its_own_random_stream(vgpu, second):
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.vgpu.get_rng_state()

    def draw(device):
        return torch.rand(9, device=device), F.dropout(torch.ones(99, device=device)), torch.randperm(9, device=device)

    first = draw("vgpu:0")
    assert torch.equal(host_state, torch.get_rng_state())
    assert_identical(draw("vgpu:1"), first)
    with torch.random.fork_rng(devices=[0], device_type="vgpu"):
        later = draw("vgpu:0")
    assert not any(map(torch.equal, first, later))
    assert_identical(draw("vgpu:0"), later)
    torch.vgpu.set_rng_state(state)
    assert_identical(draw("vgpu:0"), first)


def test_explicit_generators(vgpu):
    generator = torch.Generator("vgpu").manual_seed(3)
    assert generator.device.type == "vgpu" and generator.initial_seed() == 3
    twins = [pickle.loads(pickle.dumps(generator)), generator.clone_state(), torch.Generator("vgpu").manual_seed(3)]
    expected = vgpu.randn(4, generator=generator)
    assert all(torch.equal(vgpu.randn(4, generator=twin), expected) for twin in twins)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate", [saved_and_loaded, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_duplicates_keep_device_and_values(any_vgpu, second, duplicate):
    dense = any_vgpu.randn(3, 4)
    values = [dense.T, nn.Parameter(second.ones(2)), dense[:0], dense.to_sparse(), dense.bfloat16()]
    if duplicate is not copy.deepcopy:  # which torch lacks for this layout on any device
        values.append(dense.to_sparse_csr())
    duplicates = duplicate(values)
    assert_identical(duplicates, values)
    assert [(type(t), t.device) for t in duplicates] == [(type(t), t.device) for t in values]
    assert duplicates[0].data_ptr() != dense.data_ptr()


def test_load_keeps_sharing_and_maps_locations(any_vgpu):
    x = any_vgpu.zeros(4)
    whole, tail = saved_and_loaded([x, x[2:]])
    tail += 1
    assert whole.tolist() == [0, 0, 1, 1]
    assert saved_and_loaded(x, map_location="cpu").is_cpu
    assert isinstance(saved_and_loaded(torch.ones(2), map_location="vgpu"), VGPUTensor)


def test_accelerator_memory_counters(vgpu, second):
    accelerator = torch.accelerator
    assert accelerator.current_accelerator().type == "vgpu"
    x = vgpu.ones(MiB)
    assert accelerator.memory_allocated() == 4 * MiB and accelerator.memory_allocated(1) == 0
    assert accelerator.get_memory_info() == (2 * GiB - 4 * MiB, 2 * GiB)
    del x
    assert (accelerator.memory_allocated(), accelerator.max_memory_allocated()) == (0, 4 * MiB)
    assert accelerator.memory_reserved() == accelerator.memory_stats()["allocated_bytes.all.freed"] == 4 * MiB
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    accelerator.reset_accumulated_memory_stats()
    assert accelerator.max_memory_reserved() == accelerator.max_memory_allocated() == 0
    assert accelerator.memory_stats()["allocated_bytes.all.freed"] == 0


def test_streams_and_events(vgpu):
    side, start, end = torch.Stream(), torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    with torch.vgpu.stream(side):
        assert torch.accelerator.current_stream() == side
        x = vgpu.ones(2)
    assert torch.accelerator.current_stream() != side
    x.record_stream(side)
    torch.accelerator.current_stream().wait_stream(side)
    end.record()
    torch.accelerator.synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_data_loader_with_workers_and_pinning(any_vgpu):
    held = any_vgpu.ones(3)
    loader = DataLoader(TensorDataset(torch.arange(4.0)), batch_size=2, num_workers=1, pin_memory=True)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() and batch[1:].is_pinned() for batch in batches) and not torch.ones(2).is_pinned()
    assert sum(batch.to("vgpu", non_blocking=True).sum() for batch in batches) + held.sum() == 9


def test_custom_op_with_a_cpu_kernel(any_vgpu):
    kept = []
    with torch.library._scoped_library("vgpu_test", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.define("cuda_only(Tensor x) -> Tensor")
        library.impl("double", lambda x: kept.append(x) or torch.from_numpy(x.numpy() * 2), "CPU")
        library.impl("cuda_only", torch.clone, "CUDA")
        result = torch.ops.vgpu_test.double(operand := any_vgpu.ones(3))
        operand.resize_(1000)
        with pytest.raises(NotImplementedError, match="vgpu_test::cuda_only"):
            torch.ops.vgpu_test.cuda_only(result)
    assert result.is_vgpu and (result + any_vgpu.full((3,), 5)).tolist() == [7, 7, 7]
    assert kept[0].tolist() == [1, 1, 1]  # what the kernel kept does not dangle
