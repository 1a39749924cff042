"""Each rule of CUDA's caching allocator, on the smallest case that shows it."""

import pytest

from tests.helpers import GiB, KiB, MiB
from tests.ledger.books import allocated, cache, card, reserved, stat
from vram import OutOfMemoryError
from vram._ledger._ledger_handles import Ledger, snapshot

EXPANDABLE = "expandable_segments:True"


def segment_sizes(ledger):
    return [segment["total_size"] // MiB for segment in snapshot([ledger])["segments"]]


@pytest.mark.parametrize(
    ("settings", "nbytes", "block", "segment"),
    [
        ("", 0, 0, 0),
        ("", 1, 512, 2 * MiB),
        ("", 4096, 4096, 2 * MiB),
        ("", MiB, MiB, 2 * MiB),
        ("", MiB + 1, MiB + 512, 20 * MiB),
        ("", 10 * MiB - 512, 10 * MiB - 512, 20 * MiB),
        ("", 10 * MiB, 10 * MiB, 10 * MiB),
        ("", 11 * MiB - 512, 11 * MiB - 512, 12 * MiB),
        ("", 11 * MiB, 12 * MiB, 12 * MiB),
        ("large_segment_size_mb:64", 2 * MiB, 2 * MiB, 64 * MiB),
        ("max_split_size_mb:20", 20 * MiB + 1, 22 * MiB, 22 * MiB),
        ("roundup_power2_divisions:1", 5000, 5120, 2 * MiB),
        ("roundup_power2_divisions:4", 1200, 1536, 2 * MiB),
        ("roundup_power2_divisions:4", 8193, 10240, 2 * MiB),
        ("roundup_power2_divisions:4", 8192, 8192, 2 * MiB),
        ("roundup_power2_divisions:[32:2,>:8]", 33 * MiB, 48 * MiB, 48 * MiB),
        ("roundup_power2_divisions:[32:2,>:8]", 65 * MiB, 72 * MiB, 72 * MiB),
        ("roundup_power2_divisions:[32:2,>:8]", 8193, 12288, 2 * MiB),
        (EXPANDABLE, 1, 512, 2 * MiB),
        (EXPANDABLE, 40 * MiB - 512, 40 * MiB - 512, 40 * MiB),
        (EXPANDABLE, 41 * MiB, 41 * MiB, 60 * MiB),
    ],
)
def test_sizes(settings, nbytes, block, segment):
    ledger = card(settings)
    entry = ledger.book(nbytes)
    assert (entry.size, allocated(ledger), reserved(ledger)) == (block, block, segment)
    assert stat(ledger, "requested_bytes") == nbytes
    entry.refund()
    assert (allocated(ledger), reserved(ledger)) == (0, segment)
    ledger.empty_cache()
    assert reserved(ledger) == 0


def test_pools_and_streams_lend_nothing():
    ledger = card()
    cache(ledger, 2 * MiB)
    ledger.book(512)
    ledger.book(2 * MiB, stream=7)
    assert segment_sizes(ledger) == [20, 2, 20]


def test_the_best_fit_is_the_smallest_and_then_the_oldest():
    ledger = card()
    entries = [ledger.book(size * MiB) for size in (40, 30, 30)]
    for entry in reversed(entries):
        entry.refund()
    assert ledger.book(25 * MiB).address == entries[1].address


def test_a_cut_segment_is_not_released():
    ledger = card()
    first, _second = ledger.book(2 * MiB), ledger.book(2 * MiB)
    first.refund()
    ledger.empty_cache()
    assert reserved(ledger) == 20 * MiB
    assert (stat(ledger, "inactive_split"), stat(ledger, "inactive_split_bytes")) == (2, 18 * MiB)


def test_a_block_used_by_another_stream_stays_active_until_the_next_booking():
    ledger = card()
    own, shared = ledger.book(1000, stream=1), ledger.book(1000, stream=1)
    own.record_stream(1)
    shared.record_stream(2)
    own.refund()
    shared.refund()
    assert (allocated(ledger), stat(ledger, "active_bytes"), stat(ledger, "requested_bytes")) == (0, 1024, 1000)
    assert ledger.book(2048, stream=1).address == own.address


def test_the_cache_is_released_before_a_failure():
    ledger = card(total=100 * MiB)
    cache(ledger, 512, 60 * MiB)
    ledger.record_history()
    _held = ledger.book(70 * MiB)
    assert (ledger.stats()["num_alloc_retries"], ledger.stats()["num_ooms"], ledger.first_failure) == (1, 0, None)
    with pytest.raises(OutOfMemoryError):
        ledger.book(31 * MiB + 1)
    counts = {name: value for name, value in ledger.stats().items() if name.startswith("num_")}
    assert counts == {
        "num_alloc_retries": 2,
        "num_ooms": 1,
        "num_oom_rejections": 0,
        "num_sync_all_streams": 2,
        "num_device_alloc": 3,
        "num_device_free": 2,
    }
    events = snapshot([ledger])["device_traces"][0]
    assert [(event["action"], event["size"]) for event in events[:5]] == [
        ("segment_free", 60 * MiB),
        ("segment_free", 2 * MiB),
        ("segment_alloc", 70 * MiB),
        ("alloc", 70 * MiB),
        ("oom", 31 * MiB + 512),
    ]
    assert events[4]["device_free"] == 30 * MiB


def test_the_out_of_memory_text():
    ledger = Ledger(2 * GiB, 400 * MiB, 3)
    ledger.memory_fraction = 0.5
    _held = ledger.book(KiB), ledger.book(1020 * MiB)
    with pytest.raises(OutOfMemoryError) as caught:
        ledger.book(2 * MiB)
    assert str(caught.value).startswith(
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 3 has a total capacity of 2.00 GiB of which 626.00 MiB "
        "is free. Including non-PyTorch memory, this process has 1.39 GiB memory in use. 1024.00 MiB allowed; Of the "
        "allocated memory 1020.00 MiB is allocated by PyTorch, and 2.00 MiB is reserved by PyTorch but unallocated. "
        "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    )
    with pytest.raises(OutOfMemoryError, match="more than 1EB"):
        ledger.book(2**64 - 1)


def test_the_context_comes_off_the_capacity():
    ledger = card(total=100 * MiB, context=30 * MiB)
    assert ledger.mem_get_info() == (70 * MiB, 100 * MiB)
    with pytest.raises(OutOfMemoryError):
        ledger.book(70 * MiB + 1)
    ledger.book(70 * MiB)
    assert ledger.mem_get_info() == (0, 100 * MiB)


def test_the_memory_fraction():
    ledger = card("per_process_memory_fraction:0.25", total=128 * MiB)
    assert ledger.memory_fraction == 0.25
    with pytest.raises(OutOfMemoryError, match=r"32\.00 MiB allowed"):
        ledger.book(33 * MiB)
    ledger.memory_fraction = 1.0
    assert ledger.book(128 * MiB).size == 128 * MiB
    with pytest.raises(RuntimeError, match=r"invalid fraction:1\.5"):
        ledger.memory_fraction = 1.5


def test_the_fraction_judges_an_expandable_request_by_its_ordinary_segment():
    ledger = card(f"{EXPANDABLE},per_process_memory_fraction:0.25", total=128 * MiB)
    _held = ledger.book(22 * MiB)
    assert reserved(ledger) == 40 * MiB


def test_an_early_rejection_skips_the_retries():
    ledger = card("throw_on_cudamalloc_oom:True,per_process_memory_fraction:0.5", total=200 * MiB)
    cache(ledger, 60 * MiB)
    with pytest.raises(OutOfMemoryError, match="preemptively rejected"):
        ledger.book(70 * MiB)
    assert (reserved(ledger), ledger.stats()["num_alloc_retries"], ledger.stats()["num_oom_rejections"]) == (
        60 * MiB,
        0,
        1,
    )


@pytest.mark.parametrize(
    ("settings", "asked", "given", "segments"),
    [
        ("", 30, 30, [100, 30]),
        ("", 80, 80, [100, 80]),
        ("", 82, 100, [100]),
        (",max_non_split_rounding_mb:40", 62, 100, [100]),
    ],
)
def test_oversize_blocks_are_never_cut(settings, asked, given, segments):
    ledger = card("max_split_size_mb:50" + settings)
    cache(ledger, 100 * MiB)
    entry = ledger.book(asked * MiB)
    assert (entry.size, segment_sizes(ledger)) == (given * MiB, segments)
    stats = ledger.stats()
    assert stats["oversize_allocations"]["current"] == (given >= 50)
    assert stats["oversize_segments"]["current"] == sum(size >= 50 for size in segments)
    assert stats["max_split_size"] == 50 * MiB


@pytest.mark.parametrize(("asked", "segments"), [(20, [30, 70, 80, 20]), (100, [30, 60, 100])])
def test_only_enough_oversize_segments_are_released(asked, segments):
    ledger = card("max_split_size_mb:50", total=250 * MiB)
    _held = ledger.book(30 * MiB)
    cache(ledger, 60 * MiB, 70 * MiB, 80 * MiB)
    ledger.book(asked * MiB)
    assert (segment_sizes(ledger), ledger.stats()["num_alloc_retries"]) == (segments, 0)


@pytest.mark.parametrize(
    ("fraction", "threshold", "segments"),
    [(1, 0.1, [20, 30, 40, 50]), (0.5, 0.5, [20, 30, 40, 50]), (0.5, 0.15, [30, 40, 50]), (0.5, 0.01, [50])],
)
def test_garbage_collection_releases_the_oldest_first(fraction, threshold, segments):
    ledger = card(f"garbage_collection_threshold:{threshold}", total=1000 * MiB)
    ledger.memory_fraction = fraction
    cache(ledger, 20 * MiB, 30 * MiB, 40 * MiB)
    for _ in range(5):
        cache(ledger, 30 * MiB, 40 * MiB)
    ledger.book(50 * MiB)
    assert segment_sizes(ledger) == segments


def test_an_expandable_segment_grows_in_place_and_releases_whole_pages():
    ledger = card(EXPANDABLE)
    first, middle, last = (ledger.book(size * MiB) for size in (15, 50, 10))
    assert (middle.address, last.address) == (first.address + 15 * MiB, first.address + 65 * MiB)
    assert (reserved(ledger), stat(ledger, "segment"), stat(ledger, "inactive_split")) == (80 * MiB, 0, 0)
    middle.refund()
    ledger.empty_cache()
    assert segment_sizes(ledger) == [20, 20]
    again = ledger.book(20 * MiB)
    assert (again.address, segment_sizes(ledger)) == (middle.address, [40, 20])
    assert ledger.book(60 * MiB).address == last.address + 10 * MiB


def test_a_block_that_can_grow_counts_at_its_grown_size():
    ledger = card(EXPANDABLE)
    hole, _fence = ledger.book(10 * MiB), ledger.book(5 * MiB)
    hole.refund()
    assert ledger.book(4 * MiB).address == hole.address


def test_expandable_blocks_are_left_alone_once_the_setting_is_off():
    ledger = card(EXPANDABLE)
    cache(ledger, 40 * MiB)
    ledger.configure("expandable_segments:False")
    ledger.book(30 * MiB)
    assert segment_sizes(ledger) == [40, 30]


@pytest.mark.parametrize("settings", ["", EXPANDABLE])
def test_an_unlimited_ledger_notes_the_first_failure_and_goes_on(settings):
    ledger = card(settings, total=100 * MiB, unlimited=True)
    ledger.record_history()
    held = [ledger.book(60 * MiB)]
    assert ledger.first_failure is None
    held += [ledger.book(80 * MiB), ledger.book(400 * MiB)]
    failure = ledger.first_failure
    assert (failure["nbytes"], failure["event"]) == (80 * MiB, 2)
    assert "Tried to allocate 80.00 MiB" in failure["message"]
    assert failure["frames"][0]["filename"] == __file__
    assert (allocated(ledger), reserved(ledger), ledger.stats()["num_ooms"]) == (540 * MiB, 540 * MiB, 0)


def test_resets():
    ledger = card()
    _held = ledger.book(512)
    cache(ledger, 1024)
    assert ledger.stats()["allocated_bytes"]["small_pool"] == {
        "current": 512,
        "peak": 1536,
        "allocated": 1536,
        "freed": 1024,
    }
    ledger.reset_peaks()
    assert ledger.stats()["allocated_bytes"]["all"] == {"current": 512, "peak": 512, "allocated": 1536, "freed": 1024}
    ledger.reset_totals()
    assert ledger.stats()["allocated_bytes"]["all"] == {"current": 512, "peak": 512, "allocated": 0, "freed": 0}
    assert ledger.stats()["num_device_alloc"] == 0


def test_an_entry_is_refunded_once_and_outlives_its_ledger():
    entry = card().book(512)
    entry.refund()
    with pytest.raises(ValueError, match="already refunded"):
        entry.refund()
