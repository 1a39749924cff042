"""Allocation traces, as arrays of replay.c's events, and the workload that replays them."""

import csv
import ctypes
import gzip
import threading
from pathlib import Path

import numpy as np

from benchmarks.worker import Work
from vram import VirtualVRAM, _handles

RECORDINGS = Path(__file__).parents[2] / "shared" / "traces"


def from_cards():
    """What real cards recorded: for each trace, (address, bytes) with 0 bytes for a free."""
    for path in sorted(RECORDINGS.glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            rows = [row for row in csv.DictReader(file) if row["action"] in ("alloc", "free_requested")]
        yield [(row["address"], int(row["size"]) if row["action"] == "alloc" else 0) for row in rows]


def from_a_model():
    """The same for two training steps of a small GPT-2 on the CPU."""
    import torch

    from benchmarks.models import training

    step = training("cpu", 2).step
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
        step()

    def walk(events):
        for event in events:
            if isinstance(fields := event.extra_fields, torch._C._profiler._ExtraFields_Allocation):
                yield event.start_time_ns, fields.ptr, max(fields.alloc_size, 0)
            yield from walk(event.children)

    yield [event[1:] for event in sorted(walk(profile.profiler.kineto_results.experimental_event_tree()))]


def as_events(traces):
    """The traces one after another, each ending with all its blocks freed."""
    events = []
    for trace in traces:
        slots, unused = {}, []
        for address, nbytes in trace:
            if nbytes and address not in slots:
                slots[address] = unused.pop() if unused else len(slots)
                events.append((slots[address], nbytes))
            elif not nbytes and address in slots:  # else it was allocated before the recording began
                unused.append(slots.pop(address))
                events.append((unused[-1], 0))
        events += [(slot, 0) for slot in slots.values()]
    return np.array(events, dtype=np.uint64)


def _scatter(count):
    """Leaves `count` small blocks live, and as many holes between them as random frees make."""
    random = np.random.default_rng(0)
    slots = np.arange(2 * count)
    allocations = np.column_stack([slots, random.integers(64, 8192, 2 * count)])
    frees = np.column_stack([random.permutation(slots)[:count], np.zeros(count, dtype=int)])
    return np.concatenate([allocations, frees]).astype(np.uint64)


def replay(library, events_file, use_pool, live_blocks):
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # glibc skips locks while there is one thread
    function, events, vram = ctypes.CDLL(library).replay, np.load(events_file), VirtualVRAM("1TiB")
    function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int]

    def prepare(events, repeats):
        slots = np.zeros(len(events), dtype=np.uintp)

        def run():
            pool = vram._handle.address if use_pool else None
            assert (
                function(_handles.API_ADDRESS, pool, events.ctypes.data, len(events), slots.ctypes.data, repeats) == 0
            )

        return run

    prepare(_scatter(live_blocks), 1)()
    repeats = max(500_000 // len(events), 1)
    return Work(prepare(events, repeats), repeats * len(events) // 2)
