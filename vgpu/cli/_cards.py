"""List the cards that vgpu can stand in for.

--card takes the first column or the name, in any spelling. For another size,
add --memory.

examples:
  vgpu cards
  vgpu run --card "RTX 4090" --memory 48GiB train.py
"""

import argparse

from vgpu._cards import CARDS, DEFAULT_CARD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sources", action="store_true", help="say where each card's name and memory come from")


def run(arguments: argparse.Namespace) -> int:
    width = max(len(card.name) for card in CARDS.values())
    print(f"{'card':16}{'name':{width}}{'memory':>10}  capability")
    for key, card in CARDS.items():
        note = card.source if arguments.sources else "(default)" if key == DEFAULT_CARD else ""
        capability = "{}.{}".format(*card.capability)
        print(f"{key:16}{card.name:{width}}{card.memory / 2**30:6.1f} GiB  {capability:12}{note}".rstrip())
    return 0
