"""What the report says, whatever it was made from and however it is shown. Sizes are in bytes."""

import dataclasses
import json
from dataclasses import dataclass
from typing import NamedTuple

FITS, DOES_NOT_FIT, BAD_INPUT, NO_VERDICT = 0, 1, 2, 3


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
    reason: str | None = None  # why it cannot be told, as a clause

    def withheld(self, reason: str) -> "Verdict":
        return dataclasses.replace(self, fits=None, spare=None, tight=False, reason=reason)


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
    # These are for a script's run, and not for a snapshot.
    ended: str | None = None  # "finished", "settled" or "cut_short"
    covered: str | None = None  # such as "the first 5 steps"
    offloaded: int = 0  # weights that were kept off the card

    def partial(self, reason: str) -> "Report":
        """The job may need more than was seen, so only "does not fit" still holds."""

        def withhold(verdict: Verdict) -> Verdict:
            return verdict.withheld(reason) if verdict.fits else verdict

        return dataclasses.replace(self, verdict=withhold(self.verdict), cards=list(map(withhold, self.cards)))

    def cut_short(self, reason: str) -> "Report":
        return dataclasses.replace(self.partial(reason), ended="cut_short")

    @property
    def exit_status(self) -> int:
        if self.verdict.fits is None and self.ended:
            return NO_VERDICT
        return DOES_NOT_FIT if self.verdict.fits is False else FITS

    def to_json(self) -> str:
        fields = dataclasses.asdict(dataclasses.replace(self, timeline=[]))
        del fields["timeline"]
        error = {"error": self.verdict.reason} if self.exit_status == NO_VERDICT else {}
        return json.dumps(fields.pop("verdict") | fields | error, indent=2)
