"""Whole jobs within the RAM budget, and the faults that spilling can meet."""

import pytest
import torch
from torch import nn

from tests.device.compare import assert_identical
from tests.helpers import MiB, python
from vgpu import VGPUDevice
from vram import VirtualVRAM
from vram._base import _host
from vram._checks._pool_invariants import check


def train(device, steps, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    with torch.device(device):
        model, x = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))), torch.randn(8, 1024)
    optimizer, scaler = optimizer(model.parameters(), **options), torch.amp.GradScaler(device)
    for _ in range(steps):
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.parametrize("mode", ["foreach", "fused"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_optimizers_that_take_every_parameter_stay_within_the_budget(optimizer, mode):
    vram = VGPUDevice(VirtualVRAM(ram="32MiB")).vram
    assert_identical(train("vgpu", 2, optimizer, **{mode: True}), train("cpu", 2, optimizer, **{mode: True}))
    assert vram.stats()["peak_resident"] <= 32 * MiB < vram.stats()["bytes_read"]


def test_an_op_larger_than_the_machine_can_spare_works_through_the_file(monkeypatch):
    monkeypatch.setattr(_host, "default_ram", lambda: 32 * MiB)
    vgpu = VGPUDevice(VirtualVRAM(ram="16MiB"))
    x = vgpu.arange(32 * MiB, dtype=torch.int32)
    assert_identical(x.mul(3).add_(x), torch.arange(32 * MiB, dtype=torch.int32) * 4)
    assert vgpu.vram.stats()["resident"] <= 16 * MiB
    check(vgpu.vram._handle)


def test_a_full_disk_raises_and_work_goes_on(tmp_path):
    python(f"""
        import resource, pytest
        from tests.device.test_bigger_than_ram import *
        from vram._base import _host
        _host.default_ram = lambda: 32 * MiB
        vgpu = VGPUDevice(VirtualVRAM(ram="16MiB", spill_dir={str(tmp_path)!r}))
        tensors = [vgpu.full((MiB,), float(value)) for value in range(8)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (33 * MiB, -1))
        for grow in (lambda: [t + 1 for t in tensors], lambda: tensors[0].repeat(32)):
            with pytest.raises(RuntimeError, match="spill file in {tmp_path}: File too large"):
                grow()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert [(t + 1).unique().item() for t in tensors] == list(range(1, 9))
        assert vgpu.vram.stats()["allocated"] == 32 * MiB
        check(vgpu.vram._handle)
    """)


def test_ctrl_c_during_evictions_loses_nothing():
    python("""
        import itertools, signal
        from tests.device.test_bigger_than_ram import *
        vgpu = VGPUDevice(VirtualVRAM(ram="16MiB"))
        tensors = [vgpu.full((MiB,), float(value)) for value in range(12)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(1, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 2000)
                for tensor in itertools.cycle(tensors):
                    tensor.abs_()
            except KeyboardInterrupt:
                check(vgpu.vram._handle)
        assert [t.unique().item() for t in tensors] == list(range(12))
    """)


@pytest.mark.slow
def test_loading_and_saving_need_no_room_for_the_model(tmp_path):
    """Anonymous memory is sampled, since a checkpoint's mapped pages are the system's to drop."""
    python(f"""
        import os, threading, time, torch, transformers
        from safetensors.torch import load_file, save_file
        from tests.helpers import MiB, process_memory
        from vgpu import VGPUDevice
        from vram import VirtualVRAM
        os.chdir({str(tmp_path)!r})
        VGPUDevice(VirtualVRAM(ram="32MiB"))

        def tour(layers):
            with torch.device("vgpu"):
                model = transformers.GPT2Model(transformers.GPT2Config(n_layer=layers, vocab_size=1000))
            state = model.state_dict()
            model.save_pretrained("model")
            torch.save(state, "model.pt")
            for load in (
                lambda: transformers.GPT2Model.from_pretrained("model", device_map="vgpu").state_dict(),
                lambda: load_file("model/model.safetensors", device="vgpu"),
                lambda: torch.load("model.pt", mmap=True),
                lambda: torch.load("model.pt"),
            ):
                loaded = load()
                assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())

        def sample():
            while True:
                samples.append(process_memory("RssAnon"))
                time.sleep(0.002)

        tour(1)
        samples = []
        threading.Thread(target=sample, daemon=True).start()
        tour(16)  # 440 MiB
        assert max(samples) - samples[0] < 100 * MiB, (max(samples) - samples[0]) / MiB
    """)
