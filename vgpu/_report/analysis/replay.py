"""Puts a measured recording through a ledger, with any capacity and settings."""

from bisect import bisect_left
from collections import defaultdict
from itertools import count

from vgpu._report.analysis.run import Failure, Run
from vgpu._report.recording.segments import SMALL_SEGMENT
from vgpu._report.recording.snapshot import Queue, Segment
from vgpu._report.recording.steps import Action, Allocation, Recording
from vram._ledger import _ledger_replay
from vram._ledger._alloc_conf import Settings
from vram._ledger._ledger_handles import Entry, Ledger

ENDLESS = 1 << 52
_LONGEST_RANGE = 1 << 38  # of an expandable segment on any card


def _layout_rules(settings: Settings) -> tuple[object, ...]:
    return (
        settings.expandable_segments,
        settings.large_segment_size,
        settings.max_split_size,
        settings.roundup_power2_divisions,
    )


def _is_paged(run: Segment, start: int, page: int) -> bool:
    return (run.address - start) % page == 0


def limit(total: int, context: int, settings: Settings) -> int:
    """The most that the allocator may reserve."""
    return min(total - context, int(settings.per_process_memory_fraction * total))


class _Replay:
    def __init__(self, recording: Recording, ledger: Ledger, resized: dict[Allocation, int] | None = None) -> None:
        self.recording, self.ledger, self.resized, self.run = recording, ledger, resized or {}, Run()
        self.entries: dict[Allocation, Entry] = {}
        self.streams: dict[Queue, int] = defaultdict(count().__next__)
        self.starts = [held.address for held in recording.held]

    def inside(self, segment: Segment) -> list[Allocation]:
        return self.recording.held[bisect_left(self.starts, segment.address) : bisect_left(self.starts, segment.end)]

    def restore(self, start: int, runs: list[Segment], page: int) -> None:
        blocks: list[tuple[int, int | None]] = []
        owners, end = [], start
        for run in runs:
            blocks.append((run.address - end, None))
            end = run.address
            for held in self.inside(run):
                blocks += [(held.address - end, 0), (held.size, held.nbytes)]
                owners.append(held)
                end = held.address + held.size
            blocks.append((run.end - end, 0))
            end = run.end
        blocks, stream = [block for block in blocks if block[0]], self.streams[runs[0].queue]
        entries = _ledger_replay.restore(self.ledger, start, blocks, stream=stream, small=runs[0].small, page=page)
        for held, entry in zip(owners, entries, strict=True):
            self.entries[held], self.run.sizes[held] = entry, entry.size

    def restore_all(self, segments: list[Segment]) -> None:
        ranges = defaultdict(list)
        for segment in segments:
            if segment.expandable:
                ranges[segment.queue, segment.small].append(segment)
            else:
                self.restore(segment.address, [segment], 0)
        for runs in ranges.values():
            first = runs[0]
            page = SMALL_SEGMENT if first.small else self.ledger.settings.large_segment_size
            later = [added.address for added in self.recording.added_segments.values() if added[2:] == first[2:]]
            lower = [at for at in later if 0 < first.address - at < _LONGEST_RANGE and (first.address - at) % page == 0]
            start = min([first.address, *lower])
            self.restore(start, [run for run in runs if _is_paged(run, start, page)], page)
            for run in runs:
                if not _is_paged(run, start, page):  # in a second range
                    self.restore(run.address, [run], page)

    def begin(self, room: int) -> None:
        """From the recorded layout if this card and these settings could have come to it, or else packed anew."""
        segments = self.recording.first_segments
        if sum(segment.size for segment in segments) > room:
            self.run.ran_short = True
            segments = [segment for segment in segments if self.inside(segment)]
        same_rules = _layout_rules(self.ledger.settings) == _layout_rules(self.recording.snapshot.settings)
        if same_rules and sum(segment.size for segment in segments) <= room:
            self.restore_all(segments)
        else:
            self.run.repacked = bool(self.recording.first_segments)
            self.run.misplaced = 1
            for held in self.recording.held:
                self.book(held)
        for held in self.recording.pending:
            _ledger_replay.refund_late(self.entries[held])
        self.ledger.reset_peaks()

    def book(self, allocation: Allocation) -> Entry:
        """Recorded addresses settle what the rules leave open, for as long as the replay has kept to them."""
        hints = (0, 0) if self.run.misplaced else (allocation.new_segment, allocation.address)
        nbytes = self.resized.get(allocation, allocation.nbytes)
        entry = _ledger_replay.book(self.ledger, nbytes, self.streams[allocation.queue], *hints)
        self.entries[allocation], self.run.sizes[allocation] = entry, entry.size
        self.run.misplaced += entry.address != allocation.address
        if self.run.failure is None and self.ledger.first_failure:
            self.run.failure = Failure(allocation.born, allocation.nbytes, allocation.stack)
        return entry

    def note_usage(self) -> None:
        allocated, reserved = _ledger_replay.usage(self.ledger)
        self.run.allocated.append(allocated)
        self.run.reserved.append(reserved)

    def follow(self, *, make_room: bool, retry_failed: bool, each_step: bool = True) -> Run:
        self.note_usage()
        asked_for = 0  # releases that the capacity did not cause
        for action, allocation, _ in self.recording.steps:
            if allocation is None:
                if action == Action.EMPTY_CACHE or make_room:
                    asked_for -= self.ledger.stats()["num_device_free"]
                    self.ledger.empty_cache()
                    asked_for += self.ledger.stats()["num_device_free"]
            elif action == Action.ALLOCATE or (action == Action.FAIL and retry_failed):
                self.book(allocation)
            elif action == Action.FREE:
                self.entries.pop(allocation).refund()
            elif action == Action.FREE_LATE:
                _ledger_replay.refund_late(self.entries[allocation])
            elif action == Action.COMPLETE:
                _ledger_replay.complete(self.ledger, self.entries.pop(allocation).address)
            if each_step:
                self.note_usage()
            if action == Action.FAIL and allocation in self.entries:
                self.entries.pop(allocation).refund()  # the program never got it, so no event frees it
        stats = self.ledger.stats()
        self.run.peak_reserved = stats["reserved_bytes"]["all"]["peak"]
        self.run.ran_short |= self.run.failure is not None or stats["num_device_free"] > asked_for
        return self.run


def on_card(
    recording: Recording,
    settings: Settings,
    total: int,
    context: int = 0,
    resized: dict[Allocation, int] | None = None,
    *,
    each_step: bool = True,
) -> Run:
    """Goes on past a failure, to the full peak. A request that failed on the recorded card is made again.

    `resized` gives some allocations other sizes. A verdict does not need the figures at each step, which take a
    third of the time.
    """
    replay = _Replay(recording, Ledger(total, context, unlimited=True, settings=settings), resized)
    replay.begin(limit(total, context, settings))
    return replay.follow(make_room=False, retry_failed=True, each_step=each_step)


def on_recorded_card(recording: Recording, settings: Settings) -> Run:
    """That card's size is not in the file, so the cache is released wherever it was, and nothing fails."""
    uncapped = settings._replace(per_process_memory_fraction=1.0)
    replay = _Replay(recording, Ledger(ENDLESS, unlimited=True, settings=uncapped))
    replay.begin(ENDLESS)
    return replay.follow(make_room=True, retry_failed=False)
