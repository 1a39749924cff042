"""The report's sentences and tables as plain text, for the terminal and the page alike."""

from vgpu._report.report import Report, Verdict

_KIND_NAMES = {
    "earlier": "from before the recording",
    "optimizer_state": "optimizer state",
    "fragmentation": "fragmentation and cache",
}

Rows = list[tuple[str, ...]]


def in_units(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes} B"


def printable(text: str) -> str:
    """Names come from a file, and may hold a terminal's escape codes or half of a character."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def kind_name(kind: str) -> str:
    return _KIND_NAMES.get(kind, kind)


def _by_how_much(verdict: Verdict) -> str:
    if verdict.spare is None or (verdict.spare >= 0) != verdict.fits:
        return ""
    return f"{in_units(abs(verdict.spare))} {'to spare' if verdict.fits else 'short'}"


def headline(verdict: Verdict) -> str:
    card = verdict.card or "the recorded card"
    if verdict.fits is None:
        return "No verdict: it needs more than the recorded card is known to have. Name one with --card."
    amount = _by_how_much(verdict)
    tight = " That is within the margin." if verdict.tight else ""
    return f"{'Fits' if verdict.fits else 'Does not fit'} on {card}{amount and ': ' + amount}.{tight}"


def figures(report: Report) -> Rows:
    verdict = report.verdict
    rows: Rows = [
        ("peak allocated", in_units(report.peak_allocated), f"{report.peak_allocated:,} bytes"),
        ("peak reserved", in_units(report.peak_reserved), f"{report.peak_reserved:,} bytes"),
    ]
    if verdict.capacity is not None:
        basis = "from what the recorded card held and had free when it failed"
        if verdict.context is not None:
            basis = f"after an estimated {in_units(verdict.context)} for the CUDA context"
        rows.append(("capacity", in_units(verdict.capacity), basis))
    if report.failure:
        rows.append(("first to fail", in_units(report.failure.size), report.failure.where))
    if report.alloc_conf:
        rows.append(("settings", "", report.alloc_conf))
    return rows


def split(report: Report) -> dict[str, tuple[str, ...]]:
    return {
        kind: (kind_name(kind), in_units(size), f"{size / report.peak_reserved:.0%}")
        for kind, size in report.split.items()
        if size
    }


def lines(report: Report) -> Rows:
    return [
        (in_units(line.size), f"{line.blocks} block{'s' * (line.blocks != 1)}", line.where) for line in report.lines
    ]


def cards(report: Report) -> Rows:
    return [
        (str(card.card), "does not fit" if not card.fits else "tight" if card.tight else "fits", _by_how_much(card))
        for card in report.cards
    ]


def notes(report: Report) -> list[str]:
    margin = (
        f"A card is tight if it would not do with {in_units(report.margin.size)} less. That margin is an allowance for "
        f"what cannot be known here: {report.margin.covers}."
    )
    return [*report.notes, margin]
