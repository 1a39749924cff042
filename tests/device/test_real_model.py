"""distilgpt2, which has 313 MiB of weights, with 128 MiB of RAM."""

import copy

import pytest
import torch
import transformers

from tests.device.compare import assert_identical
from tests.helpers import MiB
from vgpu import VGPUDevice
from vram import VirtualVRAM

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def prompt():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} could not be downloaded: {error}")
    return tokenizer("A virtual GPU is useful when", return_tensors="pt").input_ids


@pytest.mark.slow
def test_generates_and_fine_tunes_with_the_cpus_values(prompt):
    vgpu = VGPUDevice(vram=VirtualVRAM("2GiB", ram="128MiB"))

    def run(device):
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        # The copy aligns the weights. Mapped from their file they are not, and the CPU then rounds differently.
        model = copy.deepcopy(model).to(device)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        generated = model.generate(prompt.to(device), max_new_tokens=12, **options)
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4), []
        for _ in range(3):
            losses.append(model(generated.sequences, labels=generated.sequences).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return generated.sequences, generated.logits, losses, list(model.parameters())

    actual = run(vgpu.device())
    stats = vgpu.vram.stats()
    assert stats["resident"] <= 128 * MiB < stats["spilled"]
    assert actual[2][-1] < actual[2][0]
    assert_identical(actual, run("cpu"))
