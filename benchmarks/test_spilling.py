"""Models that do not fit the RAM budget, against all in RAM and against accelerate's disk offload."""

import pytest

from benchmarks.worker import Worker

ROUNDS = {"decode": 20, "prefill": 6, "training": 5}


@pytest.mark.parametrize("cold", [False, True], ids=["warm", "cold"])
@pytest.mark.parametrize("share", [0.5, 0.25], ids=["half", "quarter"])
@pytest.mark.parametrize("job", ROUNDS)
@pytest.mark.parametrize("cards", [False, True], ids=["vgpu", "cuda"])
def test_spilling(race, cards, job, share, cold):
    peers = {"all in RAM": Worker("spilling:on_pool", job, 2, False, cards=cards)}
    if job != "training":  # which accelerate's offload cannot do
        peers["accelerate"] = Worker("spilling:with_accelerate", job, share, cold)
    race(Worker("spilling:on_pool", job, share, cold, cards=cards), peers, rounds=ROUNDS[job])
