"""What the commands add to importing what their scripts import."""

import pytest

from benchmarks.worker import Worker

IMPORTS = "from transformers import LlamaForCausalLM"


def test_start(race):
    ours = Worker("commands:python", "-m", "vgpu", "run", "-c", "import torch")
    race(ours, {"import torch": Worker("commands:python", "-c", "import torch")}, rounds=15)


@pytest.mark.parametrize(("size", "gpus", "steps"), [("8B", 1, 2), ("70B", 1, 2), ("70B", 8, 99), ("70B", 64, 99)])
def test_fit(race, size, gpus, steps):
    script = ("-m", "benchmarks.llama", size, str(steps))
    ours = Worker("commands:python", "-m", "vgpu", "fit", "--gpus", str(gpus), *script)
    race(ours, {"its imports": Worker("commands:python", "-c", IMPORTS)}, rounds=2, warm_up=1)
