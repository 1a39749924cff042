"""Whether a recording fits a card."""

from vgpu._cards import CARDS, Card
from vgpu._report import replay
from vgpu._report.recording import Recording
from vgpu._report.report import Margin, Verdict
from vgpu._report.run import Run
from vram._alloc_conf import Settings


def judge(recording: Recording, settings: Settings, card: Card, run: Run, margin: Margin) -> Verdict:
    """A cache grows until the card is full, so a small spare is tight only if a smaller card does fail."""
    capacity = replay.limit(card.memory, card.context, settings)
    spare, fits = capacity - run.peak_reserved, run.failure is None
    tight = fits and spare < margin.size
    if tight:
        withheld = card.memory - capacity + margin.size
        tight = replay.on_card(recording, settings, card.memory, withheld, each_step=False).failure is not None
    return Verdict(card.key, fits, spare, tight, capacity, card.context)


def on_known_cards(recording: Recording, settings: Settings, margin: Margin, known: Verdict) -> list[Verdict]:
    verdicts, roomy = [], None
    for card in sorted(CARDS.values(), key=lambda card: card.memory):
        if card.key == known.card:
            verdicts.append(known)
            continue
        run = roomy or replay.on_card(recording, settings, card.memory, card.context, each_step=False)
        verdicts.append(judge(recording, settings, card, run, margin))
        if not (run.ran_short or settings.garbage_collection_threshold or settings.expandable_segments):
            roomy = run  # a larger card would do just the same
    return verdicts
