from vram._books cimport Ledger

cdef tuple take(Ledger* ledger, bint with_events)
