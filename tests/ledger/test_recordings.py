"""The ledger against real cards."""

from tests.helpers import GiB, MiB
from tests.ledger import recordings
from tests.ledger.books import stat
from tests.ledger.recordings import each_recording
from vram._checks._ledger_invariants import check
from vram._ledger import _ledger_replay
from vram._ledger._ledger_handles import Ledger, snapshot


def follow(name, *, with_driver_addresses):
    """Returns the ledger, its entries, and how many allocations were not at their recorded addresses."""
    ledger, entries, misplaced, new_segment = Ledger(80 * GiB), {}, 0, 0
    for address, stream, blocks in recordings.segments(name, "initial"):
        small = sum(size for _, size, _ in blocks) == 2 * MiB
        layout = [(size, size * used) for _, size, used in blocks]
        for entry in _ledger_replay.restore(ledger, address, layout, stream=stream, small=small):
            entries[entry.address] = entry
    for action, address, size, stream in recordings.rows(name):
        if action == "segment_alloc" and with_driver_addresses:
            new_segment = address
        elif action == "alloc":
            entries[address] = _ledger_replay.book(ledger, size, stream, new_segment)
            misplaced += entries[address].address != address
            new_segment = 0
        elif action == "free_requested":
            _ledger_replay.refund_late(entries[address])
        elif action == "free_completed":
            _ledger_replay.complete(ledger, entries.pop(address).address)
        elif action == "segment_free":
            ledger.empty_cache()
    check(ledger)
    return ledger, entries, misplaced


def peaks(ledger):
    return stat(ledger, "allocated_bytes", "peak"), stat(ledger, "reserved_bytes", "peak")


@each_recording
def test_every_allocation_lands_at_its_recorded_address(name):
    ledger, _entries, misplaced = follow(name, with_driver_addresses=True)
    assert misplaced == 0
    assert peaks(ledger) == recordings.peaks(name)
    assert [
        (s["address"], s["stream"], [(b["address"], b["size"], b["state"] != "inactive") for b in s["blocks"]])
        for s in snapshot([ledger])["segments"]
    ] == sorted(recordings.segments(name, "final"))


@each_recording
def test_the_peaks_need_no_addresses_from_the_driver(name):
    assert peaks(follow(name, with_driver_addresses=False)[0]) == recordings.peaks(name)
