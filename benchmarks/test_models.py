"""The same torch code on the device and on the CPU."""

import pytest

from benchmarks.worker import Worker


def test_tiny_add(race):
    race(Worker("models:tiny_add", "vgpu"), {"cpu": Worker("models:tiny_add", "cpu")}, rounds=60)


@pytest.mark.parametrize(
    ("workload", "arguments", "rounds"),
    [
        pytest.param("decode", [], 20, id="gpt2_decode"),
        pytest.param("training", [4], 10, id="gpt2_4_layer_training"),
        pytest.param("training", [12], 8, id="gpt2_training"),
        pytest.param("resnet50", [], 15, id="resnet50_inference"),
    ],
)
def test_model(race, allocators, workload, arguments, rounds):
    def on(device, preload=None):
        return Worker(f"models:{workload}", device, *arguments, preload=preload)

    peers = {"cpu": on("cpu")}
    if "tcmalloc" in allocators:
        peers["cpu with tcmalloc"] = on("cpu", allocators["tcmalloc"])
    race(on("vgpu"), peers, rounds=rounds, memory=True)
