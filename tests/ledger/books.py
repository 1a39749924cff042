from tests.helpers import GiB
from vram._ledger._ledger_handles import Ledger


def card(settings="", total=GiB, **options):
    return Ledger(total, settings=settings, **options)


def stat(ledger, name, field="current", pool="all"):
    return ledger.stats()[name][pool][field]


def allocated(ledger):
    return stat(ledger, "allocated_bytes")


def reserved(ledger):
    return stat(ledger, "reserved_bytes")


def cache(ledger, *sizes):
    """Leave a free segment of each size."""
    for entry in [ledger.book(size) for size in sizes]:
        entry.refund()
