"""What the report says, whatever it was made from and however it is shown. Sizes are in bytes."""

import dataclasses
import json
from dataclasses import dataclass
from typing import NamedTuple

FITS, DOES_NOT_FIT, BAD_INPUT, SCRIPT_FAILED = 0, 1, 2, 3


@dataclass(frozen=True)
class Margin:
    size: int
    covers: str


DEFAULT_MARGIN = Margin(
    512 << 20, "cuDNN's and cuBLAS's workspaces on that card, kernels that are loaded later, and the driver's version"
)


@dataclass(frozen=True)
class Verdict:
    card: str | None  # None for the card that a snapshot was recorded on
    fits: bool | None  # None if it cannot be told
    spare: int | None = None  # capacity less peak reserved; negative if it does not fit
    tight: bool = False  # it fits, but not with the margin taken off
    capacity: int | None = None  # what the allocator may reserve
    context: int | None = None


@dataclass(frozen=True)
class Line:
    where: str
    size: int
    blocks: int


@dataclass(frozen=True)
class FailedRequest:
    size: int
    where: str


class Moment(NamedTuple):
    step: int
    kinds: tuple[int, ...]  # in the order of origins.KINDS
    reserved: int


@dataclass(frozen=True)
class Report:
    title: str
    device: int
    alloc_conf: str
    verdict: Verdict
    peak_allocated: int
    peak_reserved: int
    split: dict[str, int]  # of peak reserved: the kinds at the peak of allocated, and "fragmentation"
    lines: list[Line]
    cards: list[Verdict]
    failure: FailedRequest | None
    margin: Margin
    notes: list[str]
    timeline: list[Moment]

    @property
    def exit_status(self) -> int:
        return DOES_NOT_FIT if self.verdict.fits is False else FITS

    def to_json(self) -> str:
        fields = dataclasses.asdict(dataclasses.replace(self, timeline=[]))
        del fields["timeline"]
        return json.dumps(fields.pop("verdict") | fields, indent=2)
