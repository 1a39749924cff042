"""Time for one allocation and its free, called from C."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import vram
from benchmarks import traces
from benchmarks.worker import Worker


@pytest.fixture(scope="module")
def contestant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    library, events = folder / "replay.so", folder / "events.npy"
    source, include = Path(__file__).with_name("replay.c"), Path(vram.__file__).parent
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-I{include}", source, "-o", library], check=True)
    np.save(events, traces.as_events(traces.from_cards() if traces.RECORDINGS.is_dir() else traces.from_a_model()))

    def make(*, pool, live_blocks=0, **options):
        return Worker("traces:replay", str(library), str(events), pool, live_blocks, **options)

    return make


def test_replay(race, contestant, allocators):
    peers = {name: contestant(pool=False, preload=library) for name, library in {**allocators, "glibc": None}.items()}
    race(contestant(pool=True), peers, rounds=10)


def test_replay_among_a_million_blocks(race, contestant):
    peers = {"among a thousand": contestant(pool=True, live_blocks=10**3)}
    race(contestant(pool=True, live_blocks=10**6), peers, rounds=20)


def test_replay_against_the_baseline(race, contestant, baseline):
    race(contestant(pool=True), {"baseline": contestant(pool=True, checkout=baseline)}, rounds=40)
