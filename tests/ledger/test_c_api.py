"""A ledger and a pool together, through the C table."""

from ctypes import byref

from tests.helpers import MiB, python
from tests.ledger.books import allocated, card, stat
from tests.ledger.c_api import Error, api
from vram import VirtualVRAM


def test_a_block_carries_its_entry():
    vram, ledger, error = VirtualVRAM("64MiB"), card(total=4 * MiB), Error()
    block = api.allocate(vram._handle.address, 1000, byref(error))
    assert api.ledger_address(block) == 0
    assert api.charge(ledger.address, block, 0, byref(error)) == 0
    first = api.ledger_address(block)
    assert (allocated(ledger), stat(ledger, "requested_bytes")) == (1024, 1000)
    api.attach(block, api.book(ledger.address, 2000, 0, byref(error)))
    assert (allocated(ledger), api.ledger_address(block)) == (2048, first + 1024)
    api.record_stream(block, 1)
    api.free(block)
    assert (allocated(ledger), stat(ledger, "active_bytes"), vram.stats()["allocated"]) == (0, 2048, 0)

    block = api.allocate(vram._handle.address, 2 * MiB, byref(error))
    assert api.charge(ledger.address, block, 0, byref(error)) == -1
    assert error.text.startswith(b"CUDA out of memory. Tried to allocate 20.00 MiB")
    assert api.ledger_address(block) == 0
    api.free(block)


def test_a_forked_child_keeps_its_own_books():
    python("""
        import os, signal, threading
        from ctypes import byref
        from tests.ledger.books import allocated, card
        from tests.ledger.c_api import Error, api
        from vram._checks._ledger_invariants import check

        ledger, stop = card(), threading.Event()
        def work():
            while not stop.is_set():
                api.refund(api.book(ledger.address, 512, 0, byref(Error())))
        worker = threading.Thread(target=work)
        worker.start()
        statuses = []
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                entry = ledger.book(4096)
                check(ledger)
                os._exit(allocated(ledger) not in (4096, 4608))
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        worker.join()
        assert statuses == [0] * 30 and allocated(ledger) == 0, statuses
    """)
