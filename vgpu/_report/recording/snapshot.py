"""Checks the plain data of a torch memory snapshot, of any version, and gives one device's part of it as records."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from vgpu._report.recording.pickles import HOW_TO_RECORD, SnapshotError, check_count
from vram._ledger import _alloc_conf
from vram._ledger._alloc_conf import Settings

LARGEST_SIZE = 1 << 50

GROWTH = ("segment_alloc", "segment_map")
RELEASES = ("segment_free", "segment_unmap")
_ACTIONS = ("alloc", "free_requested", "free_completed", "oom", *GROWTH, *RELEASES)


class Frame(NamedTuple):
    filename: str
    line: int
    name: str

    @property
    def is_python(self) -> bool:
        return self.filename.endswith(".py") or self.filename.startswith("<")


Stack = tuple[Frame, ...]  # innermost first
Queue = tuple[int, int, int]  # a stream and a private pool's id. Blocks are reused only within one.


class Block(NamedTuple):
    address: int
    size: int
    nbytes: int
    pending: bool
    stack: int


class Segment(NamedTuple):
    address: int
    size: int
    queue: Queue
    small: bool
    expandable: bool

    @property
    def end(self) -> int:
        return self.address + self.size


class Event(NamedTuple):
    number: int  # in the device's trace
    action: str
    address: int  # for "oom", the bytes that the driver had free
    size: int
    queue: Queue
    stack: int
    block_size: int  # only a ledger's own events have it; otherwise 0


class Snapshot(NamedTuple):
    device: int
    segments: list[Segment]
    blocks: list[Block]  # those in use
    events: list[Event]
    stacks: list[Stack]  # the first is empty
    settings: Settings
    states_settings: bool
    other_devices: Sequence[int] = ()


def _field(record: object, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
    if not isinstance(record, dict):
        raise SnapshotError(f"it is damaged: there is a {type(record).__name__} where a record with {key!r} should be.")
    value = record.get(key, default)
    if not isinstance(value, kind):
        raise SnapshotError(f"it is damaged: a record's {key!r} is missing or of the wrong type.")
    return value


def _number(record: object, key: str, default: int | None = None, least: int = 0, most: int = 2**62) -> int:
    value: int = _field(record, key, int, default)
    if not least <= value <= most:
        raise SnapshotError(f"it is damaged: a record's {key!r} is not between {least} and {most}.")
    return value


def _queue(record: object, key: str) -> Queue:
    pool = _field(record, key, (tuple, list), (0, 0))
    if len(pool) != 2 or not (isinstance(pool[0], int) and isinstance(pool[1], int)):
        raise SnapshotError(f"it is damaged: a record's {key!r} is not a pair of numbers.")
    return _field(record, "stream", int, 0), pool[0], pool[1]


class _Stacks:
    """Numbers the distinct stacks. Torch shares frames between records, so most are known by identity."""

    def __init__(self) -> None:
        self.numbers: dict[Stack, int] = {(): 0}
        self._by_list: dict[int, int] = {}
        self._by_frames: dict[tuple[int, ...], int] = {}

    def number(self, record: object) -> int:
        frames = _field(record, "frames", (list, tuple), ())
        if id(frames) not in self._by_list:
            key = tuple(map(id, frames))
            if key not in self._by_frames:
                self._by_frames[key] = self.numbers.setdefault(tuple(map(self._frame, frames)), len(self.numbers))
            self._by_list[id(frames)] = self._by_frames[key]
        return self._by_list[id(frames)]

    @staticmethod
    def _frame(frame: object) -> Frame:
        line = _number(frame, "line", 0, least=-(2**63), most=2**64)
        return Frame(_field(frame, "filename", str, "")[-1000:], line, _field(frame, "name", str, "")[:1000])


def _segment(record: object) -> Segment:
    return Segment(
        _number(record, "address", least=1),
        _number(record, "total_size", least=1, most=LARGEST_SIZE),
        _queue(record, "segment_pool_id"),
        _field(record, "segment_type", str) == "small",
        _field(record, "is_expandable", bool, False),
    )


def _blocks(record: object, segment: Segment, stacks: _Stacks) -> list[Block]:
    blocks, address = [], segment.address
    for block in _field(record, "blocks", list):
        size, state = _number(block, "size", least=1), _field(block, "state", str)
        if state != "inactive":
            origin = (_field(block, "history", list, []) or [block])[0]  # torch 2.0 keeps the frames there
            nbytes = _number(block, "requested_size", size, most=size) or size
            blocks.append(Block(address, size, nbytes, state != "active_allocated", stacks.number(origin)))
        address += size
    if address != segment.end:
        raise SnapshotError(f"it is damaged: the blocks of the segment at {segment.address:#x} do not fill it.")
    return blocks


def _events(trace: list[object], stacks: _Stacks) -> list[Event]:
    events, queues = [], dict[Queue, Queue]()
    for number, record in enumerate(trace):
        action = _field(record, "action", str)
        if action in _ACTIONS:
            address = _number(record, "device_free") if action == "oom" else _number(record, "addr", least=1)
            size = _number(record, "size", least=1, most=2**60 - 1 if action == "oom" else LARGEST_SIZE)
            queue, block_size = _queue(record, "pool_id"), _number(record, "block_size", 0)
            queue = queues.setdefault(queue, queue)
            events.append(Event(number, action, address, size, queue, stacks.number(record), block_size))
        elif action not in ("snapshot", "annotate"):
            raise SnapshotError(f"it has an event that this version of vgpu does not know: {action!r:.40}.")
    return events


def _settings(stated: object, expandable: bool) -> Settings:
    """The text holds only the last change of settings, so the other fields come first."""
    text, settings = _field(stated, "PYTORCH_CUDA_ALLOC_CONF", str, "")[:4096], _alloc_conf.DEFAULTS
    with contextlib.suppress(ValueError, RuntimeError):  # another version's key
        settings = _alloc_conf.parse(text)
    octaves = _field(stated, "roundup_power2_divisions", dict, {})
    divisions = tuple(_number(octaves, str(1 << i), n) for i, n in enumerate(settings.roundup_power2_divisions))
    if any(count.bit_count() > 1 for count in divisions):
        raise SnapshotError("it is damaged: its roundup_power2_divisions are not powers of two.")
    max_split = _number(stated, "max_split_size", settings.max_split_size or -1, least=-1, most=2**64)
    threshold = _field(stated, "garbage_collection_threshold", (int, float), settings.garbage_collection_threshold)
    return settings._replace(
        text=text,
        expandable_segments=_field(stated, "expandable_segments", bool, expandable),
        max_split_size=max_split if 0 < max_split < LARGEST_SIZE else None,
        garbage_collection_threshold=threshold if 0 < threshold < 1 else 0.0,
        roundup_power2_divisions=divisions,
    )


def _choose_device(segments: list[object], traces: list[list[object]], wanted: int | None) -> tuple[int, list[int]]:
    """By default the one that ran out of memory, or else the fullest of those that have a history."""
    held = {device: 0 for device, trace in enumerate(traces) if any(_field(e, "action", str) == "alloc" for e in trace)}
    failed = {device for device, trace in enumerate(traces) if any(_field(e, "action", str) == "oom" for e in trace)}
    busy = set(held)
    held.update(dict.fromkeys(failed, 0))
    for segment in segments:
        device = _number(segment, "device", 0, most=127)
        held[device] = held.get(device, 0) + _number(segment, "total_size")
    if not held:
        raise SnapshotError("it shows no memory on any device. Take the snapshot after the program has used the card.")
    if wanted is None:
        wanted = max(sorted(held), key=lambda device: (device in failed, device in busy, held[device]))
    elif wanted not in held:
        raise SnapshotError(f"it has nothing for device {wanted}. Its devices are {', '.join(map(str, sorted(held)))}.")
    return wanted, sorted(set(held) - {wanted})


def read(data: object, device: int | None = None) -> Snapshot:
    if isinstance(data, list) and data and isinstance(data[0], dict) and "blocks" in data[0]:
        data = {"segments": data}  # from torch.cuda.memory_snapshot()
    if not isinstance(data, dict) or "segments" not in data:
        raise SnapshotError(f"it is a pickle, but not a memory snapshot: it has no 'segments'. {HOW_TO_RECORD}")
    records, traces = _field(data, "segments", list), _field(data, "device_traces", list, [])
    if not all(isinstance(trace, list) for trace in traces):
        raise SnapshotError("it is damaged: 'device_traces' is not a list of events for each device.")
    check_count(sum(map(len, traces)))
    check_count(sum(len(_field(record, "blocks", list)) for record in records))
    device, others = _choose_device(records, traces, device)
    return read_device(data, device)._replace(other_devices=others)


def read_device(data: dict[str, Any], device: int) -> Snapshot:
    records, traces = data["segments"], data.get("device_traces", [])
    stacks, segments, blocks = _Stacks(), [], []
    for record in records:
        if _number(record, "device", 0) == device:
            segments.append(_segment(record))
            blocks += _blocks(record, segments[-1], stacks)
    events = _events(traces[device] if device < len(traces) else [], stacks)
    expandable = any(s.expandable for s in segments) or any(e.action == "segment_map" for e in events)
    settings = _settings(_field(data, "allocator_settings", dict, {}), expandable)
    return Snapshot(device, segments, blocks, events, list(stacks.numbers), settings, "allocator_settings" in data)
