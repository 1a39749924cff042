"""The cards that vgpu can stand in for. Their figures are data, in cards.json."""

import difflib
import json
import re
from pathlib import Path
from typing import NamedTuple

DEFAULT_CARD = "a100"


class Card(NamedTuple):
    key: str
    name: str
    aliases: tuple[str, ...]
    memory: int  # the total that torch reports, which varies by some MiB with the driver
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    l2_mib: int
    shared_kib: int
    clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int
    source: str  # of the name and the memory. The rest is the maker's published specification, from memory.

    @property
    def context(self) -> int:
        """An estimate of the bytes that the CUDA context takes.

        Most of it is a stack for every thread that can be resident. The two constants give the 418 MiB that an
        idle A100 printed (ekondis/mixbench, report 18); no other card confirms them. On a card that was
        made small for a test it is a 32nd of the memory, to leave room for tensors.
        """
        estimate = (94 << 20) + 1536 * self.multiprocessors * self.threads_per_multiprocessor
        return min(estimate, self.memory >> 26 << 21)


def _load() -> dict[str, Card]:
    cards = {}
    for key, fields in json.loads(Path(__file__).with_name("cards.json").read_text()).items():
        fields.update(aliases=tuple(fields["aliases"]), capability=tuple(fields["capability"]))
        cards[key] = Card(key=key, memory=fields.pop("memory_mib") << 20, **fields)
    return cards


CARDS = _load()


def _plain(name: str) -> str:
    bare = re.sub(r"nvidia|geforce|tesla|sxm\d?|hbm\de?|[\W_]", "", name.lower())
    return re.sub(r"(?<=\d)g(i?b)?$", "g", bare)


def find_card(name: str) -> Card:
    """The card of that key or name, whatever its case, spacing and brand words."""
    if not isinstance(name, str):
        raise TypeError(f"a card is named by text, such as {DEFAULT_CARD!r}, not by {type(name).__name__}")
    known = {_plain(text): card for card in CARDS.values() for text in (card.key, card.name, *card.aliases)}
    if card := known.get(_plain(name)):
        return card
    close = dict.fromkeys(known[text].key for text in difflib.get_close_matches(_plain(name)[:64], known))
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ValueError(f"there is no card named {name!r}.{guess} The cards are {', '.join(CARDS)}.")
