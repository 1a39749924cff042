"""A GPT-2 of 1 GB with only a share of its working set in RAM."""

import tempfile
from pathlib import Path

import torch

from benchmarks.models import gpt2
from benchmarks.worker import Work
from tests.helpers import MiB, drop_page_cache, process_memory, spill_files
from vgpu import VGPUDevice
from vram import VirtualVRAM

LAYERS, WIDTH = 16, 1024
WORKING_SET = {"decode": 973 * MiB, "prefill": 1080 * MiB, "training": 4269 * MiB}  # the pool's peak, rounded


def decode(model, device):
    """One token, from a context that stays the same length."""
    with torch.no_grad():
        cache = model.eval()(torch.arange(32, device=device)[None], use_cache=True).past_key_values
    token = torch.tensor([[7]], device=device)

    @torch.no_grad()
    def step():
        model(token, past_key_values=cache, use_cache=True).logits.argmax().item()
        cache.crop(-1)

    return step


def prefill(model, device):
    tokens = torch.arange(512, device=device)[None]
    return torch.no_grad()(lambda: model.eval()(tokens, use_cache=True, logits_to_keep=1))


def training(model, device):
    tokens, optimizer = torch.arange(512, device=device).view(4, 128), torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


JOBS = {"decode": decode, "prefill": prefill, "training": training}


def on_pool(job, share, cold, layers=LAYERS, width=WIDTH, working_set=None):
    vram = VirtualVRAM("1TiB", ram=int((working_set or WORKING_SET[job]) * share))
    device, before = VGPUDevice(vram).device(), {}
    gpt2(torch.device("meta"), 1)  # imports transformers
    at_first = process_memory()
    step = JOBS[job](gpt2(device, layers, width), device)

    def prepare():
        if cold:
            drop_page_cache(spill_files(vram.spill_dir))
        vram.reset_peak_stats()
        Path("/proc/self/clear_refs").write_text("5")  # resets the process's peak
        # When memory is short the system unmaps some resident frames, and the difference is then too small.
        before.update(vram.stats(), outside=max(process_memory() - vram.stats()["resident"], at_first))

    def remark():
        stats = vram.stats()
        read, written, waited = (
            stats[name] - before[name] for name in ("bytes_read", "bytes_written", "disk_wait_seconds")
        )
        return (
            f"working set {stats['peak_allocated'] >> 20} MiB, ram {vram.ram >> 20} MiB, "
            f"peak over ram {(process_memory('VmHWM') - before['outside'] - vram.ram) / MiB:.0f} MiB, "
            f"read {read / (stats['peak_allocated'] - vram.ram):.2f} x the difference, wrote {written >> 20} MiB, "
            f"waited {waited:.3f} s"
        )

    return Work(step, prepare=prepare, remark=remark)


def with_accelerate(job, share, cold):
    import accelerate

    folder, model = tempfile.TemporaryDirectory(dir=VirtualVRAM().spill_dir), gpt2(torch.device("cpu"), LAYERS, WIDTH)
    budget = {"cpu": int(WORKING_SET[job] * share)}
    device_map = accelerate.infer_auto_device_map(model, budget, no_split_module_classes=["GPT2Block"])
    if set(device_map.values()) == {"disk"}:  # which dispatch_model cannot do
        model = accelerate.disk_offload(model, folder.name, execution_device=torch.device("cpu"))
    else:
        model = accelerate.dispatch_model(model, device_map, main_device="cpu", offload_dir=folder.name)
    return Work(JOBS[job](model, "cpu"), prepare=lambda: drop_page_cache(Path(folder.name).iterdir() if cold else []))
