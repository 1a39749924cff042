"""Report on a real card's memory snapshot, as recorded or on another card or allocator setting."""

import argparse
from pathlib import Path

from vgpu._cards import find_card
from vgpu._report import build, output, pickles
from vram import _alloc_conf


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", type=Path, help="from torch.cuda.memory._dump_snapshot")
    parser.add_argument("--device", metavar="N", type=int, help="default: the one that failed, or else the fullest")
    parser.add_argument("--card", metavar="NAME", help="default: the card that it was recorded on")
    parser.add_argument(
        "--alloc-conf", metavar="SETTINGS", help="written as PYTORCH_CUDA_ALLOC_CONF; replaces the file's settings"
    )
    output.add_arguments(parser)
    parser.epilog = "The exit status is 0 if it fits, 1 if it does not, and 2 for bad input."


def run(arguments: argparse.Namespace) -> int:
    path = arguments.snapshot
    try:
        card = None if arguments.card is None else find_card(arguments.card)
    except ValueError as error:
        return output.refuse(f"--card: {error}")
    try:
        settings = None if arguments.alloc_conf is None else _alloc_conf.parse(arguments.alloc_conf)
    except (ValueError, RuntimeError) as error:
        return output.refuse(f"--alloc-conf: {error}")
    if arguments.html and arguments.html.exists() and path.exists() and arguments.html.samefile(path):
        return output.refuse("--html would overwrite the snapshot. Give the page a name of its own.")
    try:
        report = build.from_snapshot(
            pickles.load(path), path.name, device=arguments.device, card=card, settings=settings
        )
    except pickles.SnapshotError as error:
        return output.refuse(f"cannot replay {path}: {error}")
    return output.show(report, arguments)
