"""Train a small transformer, mostly on disk, and compare it with the CPU.

It downloads nothing.

examples:
  vgpu demo
  vgpu demo --ram 32MiB

exit status:
  0  the trained weights equal the CPU's
  1  they differ, or the bridge could not be built
  2  bad input
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vgpu import VGPUDevice
from vram import VirtualVRAM
from vram._base._sizes import parse_typed_size

if TYPE_CHECKING:
    from torch import Tensor, nn

_TEXT = b"Tensors live in a pool, the pool spills to disk, and the numbers are the ones that the CPU gives. " * 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ram",
        type=_pool,
        default="128MiB",
        dest="vram",
        metavar="SIZE",
        help="the most to keep in RAM (default: %(default)s)",
    )


def _pool(ram: str) -> VirtualVRAM:
    try:
        return VirtualVRAM("2GiB", ram=parse_typed_size(ram, "ram", warn_only=True))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    vgpu = VGPUDevice(arguments.vram)

    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True, norm_first=True) for _ in range(6)]
    on_cpu = nn.Sequential(nn.Embedding(256, 512), *layers, nn.LayerNorm(512), nn.Linear(512, 256))
    on_device = copy.deepcopy(on_cpu).to(vgpu.device())
    text = torch.tensor([list(_TEXT)])
    print(f"Training {sum(p.numel() for p in on_cpu.parameters()) / 1e6:.0f} million parameters with AdamW")
    print(f"step  {'loss on cpu':14}loss on {vgpu}")
    losses = zip(_train(on_cpu, text), _train(on_device, text.to(vgpu.device())), strict=True)
    for step, (expected, actual) in enumerate(losses, start=1):
        print(f"{step:<6}{expected:<14.7f}{actual:.7f}", flush=True)

    stats = {name: f"{nbytes / 2**20:.0f} MiB" for name, nbytes in vgpu.vram.stats().items()}
    print(f"Peak on the device: {stats['peak_allocated']}. Peak in RAM: {stats['peak_resident']}.")
    print(f"Written to disk: {stats['bytes_written']}. Read back: {stats['bytes_read']}.")
    same = all(torch.equal(a, b.cpu()) for a, b in zip(on_cpu.parameters(), on_device.parameters(), strict=True))
    print("The trained weights", "equal the CPU's, bit for bit." if same else "DIFFER from the CPU's.")
    return 0 if same else 1


def _train(model: nn.Sequential, text: Tensor) -> Iterator[float]:
    import torch

    embedding, *layers, norm, head = model
    mask = torch.nn.Transformer.generate_square_subsequent_mask(text.size(1) - 1, device=text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(5):
        hidden = embedding(text[:, :-1])
        for layer in layers:
            hidden = layer(hidden, mask, is_causal=True)
        loss = torch.nn.functional.cross_entropy(head(norm(hidden))[0], text[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
