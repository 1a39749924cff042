"""Training on a card whose data is partly on disk."""

import json

import torch

from tests.helpers import MiB, python
from vgpu import VGPUDevice


def train_and_report():
    torch.manual_seed(0)
    weights = [torch.randn(512, 1024, device="cuda", requires_grad=True) for _ in range(12)]
    weights.append(torch.randn(300, device="cuda", dtype=torch.double, requires_grad=True))
    pool, figures = VGPUDevice().vram, []
    for kind, options in [(torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}), (torch.optim.AdamW, {})]:
        optimizer = kind(weights, **options)
        for _ in range(2):
            sum(weight.square().sum() for weight in weights).backward()
            torch.cuda.reset_peak_memory_stats()
            before = pool.stats()["bytes_read"]
            optimizer.step()
            read = pool.stats()["bytes_read"] - before
            figures += [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
            figures += [weight.sum().item() for weight in weights]
    print(json.dumps([figures, read]))


def test_adam_reads_its_state_once_and_keeps_the_cards_values_and_peaks():
    source = (
        "import vgpu; vgpu.as_cuda(ram={!r}); from tests.cuda.test_spilling import train_and_report; train_and_report()"
    )
    (in_ram, _), (on_disk, read) = (
        json.loads(python(source.format(ram), env={"VGPU_MACHINE": "{}"}).stdout) for ram in ("1GiB", "32MiB")
    )
    assert on_disk == in_ram
    assert 0 < read < 1.2 * 4 * 24 * MiB  # parameters, gradients and two moments
