"""Seeded random work, with the ledger recounted after every step."""

import random
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref

import pytest

from tests.helpers import MiB
from tests.ledger.books import allocated, card, reserved
from tests.ledger.c_api import Error, api
from vram import OutOfMemoryError
from vram._checks._ledger_invariants import check
from vram._ledger._ledger_handles import snapshot

SETTINGS = [
    "expandable_segments:False",
    "expandable_segments:True",
    "max_split_size_mb:24",
    "expandable_segments:True,max_split_size_mb:24",
    "roundup_power2_divisions:[2:2,>:8],large_segment_size_mb:13",
    "garbage_collection_threshold:0.4,per_process_memory_fraction:0.9",
]


def book(ledger, nbytes, stream):
    """An entry or None, as the check for room foretold without changing anything."""
    before, error = ledger.stats(), Error()
    refused = api.ledger_room(ledger.address, nbytes, stream, byref(error))
    assert ledger.stats() == before
    try:
        entry = ledger.book(nbytes, stream)
    except OutOfMemoryError as failure:
        assert refused and error.text.decode() == str(failure)
        return None
    assert not refused and entry.size >= nbytes
    return entry


@pytest.mark.parametrize("unlimited", [False, True])
@pytest.mark.parametrize("seed", range(2 * len(SETTINGS)))
def test_random_work(seed, unlimited):
    rng, entries = random.Random(seed), []
    ledger = card(SETTINGS[seed % len(SETTINGS)], total=300 * MiB, context=7 * MiB, unlimited=unlimited)
    for _ in range(800):
        choice = rng.random()
        if choice < 0.52:
            if entry := book(ledger, rng.randrange(rng.choice([2000, 2 * MiB, 12 * MiB, 90 * MiB])), rng.randrange(2)):
                entries.append(entry)
        elif choice < 0.97 and entries:
            entry = entries.pop(rng.randrange(len(entries)))
            if rng.random() < 0.2:
                entry.record_stream(1)
            entry.refund()
        elif choice < 0.99:
            ledger.empty_cache()
        elif seed >= len(SETTINGS):
            ledger.configure(rng.choice(SETTINGS))
        check(ledger)
        assert allocated(ledger) == sum(entry.size for entry in entries)
    assert ledger.first_failure
    blocks = [block for segment in snapshot([ledger])["segments"] for block in segment["blocks"]]
    assert sum(block["size"] for block in blocks) == reserved(ledger)
    assert [(block["address"], block["size"]) for block in blocks if block["state"] == "active_allocated"] == sorted(
        (entry.address, entry.size) for entry in entries if entry.size
    )
    while entries:
        entries.pop().refund()
    ledger.empty_cache()
    assert (reserved(ledger), snapshot([ledger])["segments"]) == (0, [])


@pytest.mark.parametrize("recording", [None, "all"])
def test_threads(recording):
    ledger = card(total=4096 * MiB)
    ledger.record_history(recording, max_entries=100)

    def work(seed):
        rng, error = random.Random(seed), Error()
        for _ in range(100):
            for entry in [
                api.book(ledger.address, rng.randrange(1, 4 * MiB), seed % 2, byref(error)) for _ in range(9)
            ]:
                api.refund(entry)
            api.ledger_empty_cache(ledger.address)
            snapshot([ledger])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    check(ledger)
    assert ledger.stats()["allocation"]["all"] | {"peak": 0} == {
        "current": 0,
        "peak": 0,
        "allocated": 3600,
        "freed": 3600,
    }
