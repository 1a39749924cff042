"""DDP on two cards with "nccl", and on CPU tensors with gloo."""

import pytest

from benchmarks.worker import Worker


@pytest.mark.parametrize(("model", "rounds"), [("tiny_mlp", 100), ("mlp", 40), ("gpt2", 12)])
def test_ddp_step(race, model, rounds):
    race(Worker("ddp:training", "nccl", model), {"cpu on gloo": Worker("ddp:training", "gloo", model)}, rounds=rounds)
