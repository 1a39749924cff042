"""What the commands add to importing what their scripts import."""

import sys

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


def test_fit_as_in_docker(race):
    """With no mount namespace, ptrace redirects the script's files."""
    fit = ("-m", "vgpu", "fit", "-m", "benchmarks.llama", "8B", "2")
    ours = Worker("commands:python", "-m", "tests.fit.restricted", "unshare,mount", "", sys.executable, *fit)
    peers = {
        "as it is": Worker("commands:python", *fit),
        "unprotected": Worker("commands:python", *fit[:3], "--keep", "/", *fit[3:]),
    }
    race(ours, peers, rounds=3, warm_up=1)
