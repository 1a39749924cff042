import pickle
import sys

import pytest

from tests.helpers import MiB, python
from tests.ledger.books import cache, card
from vram._ledger._ledger_handles import snapshot


def events(ledger):
    return snapshot([ledger])["device_traces"][-1]


def test_events_and_their_stacks():
    ledger = card(device=2)
    ledger.record_history()
    entry, line = ledger.book(1000, stream=5), sys._getframe().f_lineno
    entry.refund()
    ledger.empty_cache()
    traces = snapshot([ledger])["device_traces"]
    assert traces[:2] == [[], []]
    assert [(e["action"], e["addr"], e["size"], e["stream"], e["frames"][0]["line"]) for e in traces[2][:-1]] == [
        ("segment_alloc", entry.address, 2 * MiB, 5, line),
        ("alloc", entry.address, 1000, 5, line),
        ("free_requested", entry.address, 1000, 5, line + 1),
        ("free_completed", entry.address, 1000, 5, line + 1),
        ("segment_free", entry.address, 2 * MiB, 5, line + 2),
    ]
    assert traces[2][1]["frames"][0] == {"filename": __file__, "line": line, "name": "test_events_and_their_stacks"}
    assert traces[2][-1]["action"] == "snapshot"


@pytest.mark.parametrize(("context", "on_block", "on_event"), [(None, 0, 0), ("state", 1, 0), ("alloc", 1, 1)])
def test_what_gets_a_stack(context, on_block, on_event):
    ledger = card()
    ledger.record_history(context=context)
    _held = ledger.book(512)
    taken = snapshot([ledger])
    assert bool(taken["segments"][0]["blocks"][0]["frames"]) == on_block
    assert bool(taken["device_traces"][0][1]["frames"]) == on_event


def test_only_the_latest_events_are_kept():
    ledger = card()
    ledger.record_history(max_entries=1500, skip_actions=["free_requested", "free_completed", "snapshot"])
    for nbytes in range(1, 4001):
        ledger.book(nbytes)
    assert [event["size"] for event in events(ledger)] == list(range(2501, 4001))
    ledger.record_history(max_entries=3)
    assert [event["size"] for event in events(ledger)] == [3999, 4000, 0]
    assert ledger.events_recorded == 4002


def test_clearing_and_stopping():
    ledger = card()
    ledger.record_history()
    cache(ledger, 512)
    ledger.record_history(clear=True)
    assert [event["action"] for event in events(ledger)] == ["snapshot"]
    ledger.record_history(None)
    cache(ledger, 512)
    assert (events(ledger), ledger.is_recording) == ([], False)
    with pytest.raises(RuntimeError, match="expected state to be"):
        ledger.record_history("yes")


def test_a_refund_leaves_a_rising_exception_alone():
    ledger = card()
    ledger.record_history()
    with pytest.raises(ZeroDivisionError):
        print(ledger.book(512), 1 / 0)
    assert events(ledger)[2]["action"] == "free_requested"


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_torch_reads_the_snapshot_and_the_stats(settings, tmp_path):
    ledger = card(settings)
    ledger.record_history()
    held = [ledger.book(size) for size in (1000, 3 * MiB, 50 * MiB, 30 * MiB)]
    held[2].refund()
    ledger.empty_cache()
    held[1].record_stream(1)
    held[1].refund()
    path = tmp_path / "books.pickle"
    path.write_bytes(pickle.dumps((snapshot([ledger]), ledger.stats())))
    shown = python(f"""
        import pickle, torch
        from torch.cuda import _memory_viz as viz
        with open({str(path)!r}, "rb") as file:
            snapshot, stats = pickle.load(file)
        print(viz.segsum(snapshot), viz.trace(snapshot), viz.memory(snapshot, str), viz.segments(snapshot, str))
        assert "<html" in viz.trace_plot(snapshot) and "<html" in viz.segment_plot(snapshot)
        torch.cuda.memory.memory_stats_as_nested_dict = lambda device=None: stats
        print(torch.cuda.memory_summary(0), "reserved", torch.cuda.memory_reserved(0))
    """).stdout
    assert "test_torch_reads_the_snapshot_and_the_stats" in shown
    assert "PyTorch CUDA memory summary" in shown
    assert f"reserved {ledger.stats()['reserved_bytes']['all']['current']}" in shown
