"""The real cards' recordings in ../shared/traces, which are not part of the project."""

import csv
import gzip
import re

import pytest

from tests.helpers import ROOT

FOLDER = ROOT.parent / "shared" / "traces"
NAMES = sorted(path.name.removesuffix(".csv.gz") for path in FOLDER.glob("*.csv.gz"))

each_recording = pytest.mark.parametrize(
    "name", NAMES or [pytest.param(None, marks=pytest.mark.skip(reason="there are no recordings in ../shared/traces"))]
)


def rows(name):
    with gzip.open(FOLDER / f"{name}.csv.gz", "rt") as file:
        return [
            (row["action"], int(row["address"]), int(row["size"]), int(row["stream"])) for row in csv.DictReader(file)
        ]


def segments(name, moment):
    """The "initial" or "final" segments as (address, stream, blocks), each block (address, size, is in use)."""
    found = []
    for action, address, size, stream in rows(name):
        if action == f"{moment}_segment":
            found.append((address, size, stream, []))
        elif action == f"{moment}_block":
            found[-1][3].append((address, size))
    return [(address, stream, list(_tile(address, size, used))) for address, size, stream, used in found]


def _tile(start, length, used):
    end = start + length
    for address, size in [*sorted(used), (end, 0)]:
        if address > start:
            yield start, address - start, False
        if size:
            yield address, size, True
        start = address + size


def peaks(name):
    """Allocated and reserved, from the folder's own table."""
    row = re.search(
        rf"^\| {re.escape(name)} \|.*?\| \d+ \| (\d+) \| (\d+) \|", (FOLDER / "README.md").read_text(), re.M
    )
    return int(row[1]), int(row[2])
