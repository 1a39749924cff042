"""The memory that a recorded allocator held from the driver, followed forwards or backwards through its events."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter

from vgpu._report.recording.pickles import SnapshotError
from vgpu._report.recording.snapshot import GROWTH, RELEASES, Segment, Snapshot

MiB = 1 << 20
LARGEST_SMALL, SMALL_SEGMENT = MiB, 2 * MiB
_ADDRESS = attrgetter("address")


class Segments:
    """In order of address. Neighbouring pages of an expandable segment are kept as one."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.held: list[Segment] = []
        self.reserved = 0
        for segment in segments:
            self.add(segment)

    def _before(self, address: int) -> int:
        return bisect_right(self.held, address, key=_ADDRESS) - 1

    def find(self, address: int) -> Segment | None:
        index = self._before(address)
        return self.held[index] if index >= 0 and address < self.held[index].end else None

    def add(self, new: Segment) -> None:
        index = self._before(new.end - 1) + 1
        if index and self.held[index - 1].end > new.address:
            raise SnapshotError(f"it contradicts itself: two segments overlap at {new.address:#x}. Record it again.")
        self.held.insert(index, new)
        self.reserved += new.size
        for i in (index, index - 1):
            if new.expandable and 0 <= i < len(self.held) - 1:
                low, high = self.held[i : i + 2]
                if low.end == high.address and low[2:] == high[2:]:
                    self.held[i : i + 2] = [low._replace(size=low.size + high.size)]

    def remove(self, address: int, size: int) -> Segment | None:
        """Returns the segment that held those bytes, if there was one."""
        old = self.find(address)
        if old is None or address + size > old.end:
            return None
        index = self._before(address)
        rests = old._replace(size=address - old.address), Segment(address + size, old.end - address - size, *old[2:])
        self.held[index : index + 1] = [rest for rest in rests if rest.size]
        self.reserved -= size
        return old


def _page_owners(snapshot: Snapshot) -> list[tuple[int, bool]]:
    """Addresses in expandable segments, each with whether it is known to be in the small pool."""
    known = [(segment.address, segment.small) for segment in snapshot.segments if segment.expandable]
    if snapshot.settings.expandable_segments:
        known += [(event.address, event.size <= LARGEST_SMALL) for event in snapshot.events if event.action == "alloc"]
    return sorted(set(known))


def _are_small_pages(address: int, size: int, page: int, owners: list[tuple[int, bool]]) -> bool:
    """No event says which pool its pages are in. Each pool has its own range, so ask the nearest known address."""
    index = bisect_left(owners, (address, False))
    near = owners[max(index - 1, 0) : index + 1]
    return size % page != 0 or (bool(near) and min(near, key=lambda owner: abs(owner[0] - address))[1])


def rewind(snapshot: Snapshot) -> tuple[list[Segment], dict[int, Segment]]:
    """The segments before the first event, and the one that each growth event added, by the event's number."""
    segments, added, owners = Segments(snapshot.segments), {}, _page_owners(snapshot)
    for event in reversed(snapshot.events):
        if event.action not in GROWTH and event.action not in RELEASES:
            continue
        paged = event.action in ("segment_map", "segment_unmap")
        small = event.size == SMALL_SEGMENT
        if paged:
            small = _are_small_pages(event.address, event.size, snapshot.settings.large_segment_size, owners)
        segment = Segment(event.address, event.size, event.queue, small, paged)
        if event.action in RELEASES:
            segments.add(segment)
        else:
            later = segments.remove(event.address, event.size) or segment
            added[event.number] = later._replace(address=event.address, size=event.size)
    return segments.held, added
