"""The recorded card's own figures, from its addresses alone. Events give only unrounded sizes."""

from bisect import bisect_left, bisect_right

from vgpu._report.analysis.run import Failure, Run
from vgpu._report.recording.pickles import SnapshotError
from vgpu._report.recording.segments import LARGEST_SMALL, Segments
from vgpu._report.recording.snapshot import GROWTH, RELEASES
from vgpu._report.recording.steps import GAPS, Action, Allocation, Recording
from vram._ledger import _ledger_replay
from vram._ledger._ledger_handles import Ledger


class _Card:
    def __init__(self, recording: Recording) -> None:
        self.settings = recording.snapshot.settings
        self.rules = Ledger(1, settings=self.settings)
        self.segments = Segments(recording.first_segments)
        self.starts: list[int] = []
        self.active: list[Allocation] = []

    def rounded(self, allocation: Allocation) -> int:
        return _ledger_replay.sizes(self.rules, allocation.nbytes)[0]

    def place(self, allocation: Allocation, room: int | None = None) -> None:
        """Give it its size: the rounded request, and the rest of the hole if that was too small to cut off."""
        address, segment = allocation.address, self.segments.find(allocation.address)
        if segment is None:
            raise SnapshotError(f"it contradicts itself: the block at {address:#x} is in no segment. {GAPS}")
        index = bisect_right(self.starts, address)
        hole = min([segment.end, *self.starts[index : index + 1]]) - address
        if not allocation.size:
            size, max_split = min(self.rounded(allocation), hole), self.settings.max_split_size
            oversize = max_split is not None and size >= max_split
            whole = not segment.small and not segment.expandable and (oversize or hole - size <= LARGEST_SMALL)
            allocation.size = hole if whole else room or size
        overlaps = index and self.starts[index - 1] + self.active[index - 1].size > address
        if overlaps or not allocation.nbytes <= allocation.size <= hole:
            raise SnapshotError(f"it contradicts itself: two blocks overlap at {address:#x}. {GAPS}")
        allocation.queue = segment.queue
        self.starts.insert(index, address)
        self.active.insert(index, allocation)

    def remove(self, allocation: Allocation) -> None:
        index = bisect_left(self.starts, allocation.address)
        del self.starts[index], self.active[index]


def _uncut_rests(recording: Recording, card: _Card) -> dict[Allocation, int]:
    """A large block from before the recording may hide an uncut rest. Whatever lands right behind it shows that."""
    large = [held for held in recording.held if not held.size and held.nbytes > LARGEST_SMALL]
    starts, sizes = [held.address for held in large], dict[Allocation, int]()
    gone: set[Allocation] = set()
    for action, allocation, _ in recording.steps:
        if allocation is None:
            continue
        if action in (Action.FREE, Action.COMPLETE):
            gone.add(allocation)
        elif action == Action.ALLOCATE and (index := bisect_left(starts, allocation.address)):
            held = large[index - 1]
            segment, distance = card.segments.find(held.address), allocation.address - held.address
            inside = segment and not segment.expandable and allocation.address < segment.end
            if inside and held not in gone and 0 <= distance - card.rounded(held) <= LARGEST_SMALL:
                sizes.setdefault(held, distance)
    return sizes


def measure(recording: Recording) -> Run:
    """Also fills in each allocation's size and queue."""
    card, run = _Card(recording), Run()
    sizes = _uncut_rests(recording, card)
    for held in reversed(recording.held):
        card.place(held, sizes.get(held))
        run.sizes[held] = held.size
    allocated = sum(held.size for held in recording.held if held not in recording.pending)
    run.allocated, run.reserved, run.peak_reserved = [allocated], [card.segments.reserved], card.segments.reserved
    changes = [event for event in reversed(recording.snapshot.events) if event.action in (*GROWTH, *RELEASES)]

    def follow_driver(until: float) -> None:
        while changes and changes[-1].number <= until:
            change = changes.pop()
            if change.action in GROWTH:
                card.segments.add(recording.added_segments[change.number])
            else:
                card.segments.remove(change.address, change.size)
            run.peak_reserved = max(run.peak_reserved, card.segments.reserved)

    for number, (action, allocation, event) in enumerate(recording.steps):
        follow_driver(event.number)
        if allocation is not None:
            if action == Action.ALLOCATE:
                card.place(allocation)
                run.sizes[allocation] = allocation.size
                allocated += allocation.size
            elif action == Action.FAIL:
                run.failure = run.failure or Failure(number, allocation.nbytes, allocation.stack)
            if action in (Action.FREE, Action.FREE_LATE):
                allocated -= allocation.size
            if action in (Action.FREE, Action.COMPLETE):
                card.remove(allocation)
        run.allocated.append(allocated)
        run.reserved.append(card.segments.reserved)
    follow_driver(float("inf"))
    return run
