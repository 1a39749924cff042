"""The report of a ledger that has just run a program."""

import pytest

from tests.helpers import GiB, MiB
from tests.ledger.books import stat
from tests.report.snapshots import recording_ledger, train
from vgpu._cards import CARDS
from vgpu._report.build import from_ledger
from vgpu._report.render import page, text
from vram._ledger._ledger_handles import Ledger

T4 = CARDS["t4"]


def t4():
    return recording_ledger(T4.memory, T4.context, unlimited=True)


def test_a_job_that_does_not_fit_gets_its_full_peak():
    ledger = t4()
    _held = train(ledger, 2 * GiB)
    report = from_ledger(ledger, T4, "train.py", notes=["A note."])
    assert (report.peak_allocated, report.peak_reserved) == (28 * GiB, stat(ledger, "reserved_bytes", "peak"))
    assert (report.verdict.fits, report.exit_status, report.failure.size) == (False, 1, 4 * GiB)
    assert report.notes == ["A note."]
    for verdict in report.cards:
        card = CARDS[verdict.card]
        other = Ledger(card.memory, card.context, unlimited=True)
        train(other, 2 * GiB)
        assert verdict.fits == (other.first_failure is None)
        assert verdict.spare == card.memory - card.context - stat(other, "reserved_bytes", "peak")


def test_a_label_names_the_block_that_was_there_at_the_time():
    ledger = t4()
    first = ledger.book(20 * MiB)
    labels = [(ledger.events_recorded, first.address, "gradients")]
    first.refund()
    held = [ledger.book(20 * MiB), ledger.book(30 * MiB)]
    labels.append((ledger.events_recorded, held[1].address, "parameters"))
    split = from_ledger(ledger, T4, "", labels=labels).split
    assert (split["gradients"], split["other"], split["parameters"]) == (0, 20 * MiB, 30 * MiB)


def test_the_figures_outlast_a_reset_and_a_change_of_settings():
    ledger = t4()
    ledger.configure("roundup_power2_divisions:2")
    ledger.book(5 * MiB).refund()
    ledger.configure("")
    ledger.reset_peaks()
    assert from_ledger(ledger, T4, "").peak_allocated == 6 * MiB


def test_the_timeline_keeps_the_peak():
    ledger = t4()
    for step in range(5000):
        ledger.book(GiB if step == 3333 else 512).refund()
    timeline = from_ledger(ledger, T4, "").timeline
    assert sorted(sum(moment.kinds) for moment in timeline) == [512] * (len(timeline) - 1) + [GiB]


def test_a_program_that_never_used_the_card():
    report = from_ledger(t4(), T4, "idle.py")
    assert "Fits on t4" in text.render(report) and "Fits on t4" in page.render(report)


def test_a_partial_history_is_refused():
    ledger = t4()
    ledger.record_history(max_entries=2)
    train(ledger)
    with pytest.raises(ValueError, match="whole history"):
        from_ledger(ledger, T4, "")
