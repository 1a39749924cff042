"""Whether a recording fits a card."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from vgpu._cards import CARDS, Card
from vgpu._report.analysis import replay
from vgpu._report.analysis.run import Run
from vgpu._report.recording.steps import Allocation, Recording
from vgpu._report.report import Margin, Verdict
from vram._ledger._alloc_conf import Settings

_SEGMENT = 20 << 20  # one more small request can cost a whole one
_MOST_UNCERTAINTY = 256 << 20
_NEEDS_AMPERE = re.compile(r"flash_attention|cudnn_attention|pytorch_flash::|/flash_attn/|:sdpa_attention_forward$")


@dataclass
class Difference:
    """Between the recorded run and one on another card."""

    reason: str | None = None  # why that one would make other allocations
    has_same_model: bool = True  # even so, its parameters, gradients and optimizer state are the same
    workspaces: dict[int, int] = field(default_factory=dict)  # cuBLAS's size there, by its size here
    temporaries: int = 0  # the most bytes by which a kernel's own may differ


def from_stacks(recording: Recording) -> dict[str, Difference]:
    """A snapshot does not name its card, but may show kernels that older cards lack."""
    places = {f"{frame.filename}:{frame.name}" for stack in recording.snapshot.stacks for frame in stack}
    if not any(map(_NEEDS_AMPERE.search, places)):
        return {}
    lacking = Difference("the recording uses fused attention, which may take another kernel there")
    return {key: lacking for key, card in CARDS.items() if card.capability < (8, 0)}


@dataclass
class Judge:
    recording: Recording
    settings: Settings
    margin: Margin
    differences: Mapping[str, Difference]
    workspaces: list[Allocation]
    model_bytes: int  # of parameters, gradients and optimizer state at the peak

    def _replay(self, card: Card, less: int = 0) -> Run:
        sizes = self.differences.get(card.key, Difference()).workspaces
        resized = {each: sizes[each.nbytes] for each in self.workspaces if each.nbytes in sizes}
        withheld = card.memory - replay.limit(card.memory, card.context, self.settings) + less if less else card.context
        return replay.on_card(self.recording, self.settings, card.memory, max(withheld, 0), resized, each_step=False)

    def verdict(self, card: Card, run: Run) -> Verdict:
        """A cache grows until the card is full, so a small spare is tight only if a smaller card does fail."""
        capacity = replay.limit(card.memory, card.context, self.settings)
        spare, fits = capacity - run.peak_reserved, run.failure is None
        tight = fits and spare < self.margin.size and self._replay(card, self.margin.size).failure is not None
        verdict = Verdict(card.key, fits, spare, tight, capacity, card.context)
        difference = self.differences.get(card.key, Difference())
        if difference.reason and difference.has_same_model and self.model_bytes > capacity:
            return dataclasses.replace(verdict, fits=False, spare=None, tight=False)
        if difference.reason:
            return verdict.withheld(difference.reason)
        if difference.temporaries and self._could_turn(card, verdict, difference.temporaries + _SEGMENT):
            return verdict.withheld("its kernels' temporaries have other sizes there, which could decide it")
        return verdict

    def _could_turn(self, card: Card, verdict: Verdict, uncertainty: int) -> bool:
        if abs(verdict.spare or 0) > uncertainty:
            return False
        if uncertainty > _MOST_UNCERTAINTY or not verdict.fits:
            return True
        return verdict.tight and self._replay(card, uncertainty).failure is not None

    def on_known_cards(self, known: Verdict) -> list[Verdict]:
        verdicts: list[Verdict] = []
        roomy: dict[str, Run] = {}  # runs that a larger card with the same workspaces would repeat exactly
        depends_on_size = self.settings.garbage_collection_threshold or self.settings.expandable_segments
        for card in sorted(CARDS.values(), key=lambda card: replay.limit(card.memory, card.context, self.settings)):
            if card.key == known.card:
                verdicts.append(known)
                continue
            workspaces = repr(self.differences.get(card.key, Difference()).workspaces)
            run = roomy.get(workspaces) or self._replay(card)
            verdicts.append(self.verdict(card, run))
            if not (run.ran_short or depends_on_size):
                roomy[workspaces] = run
        return verdicts
