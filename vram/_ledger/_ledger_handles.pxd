from vram._ledger cimport _types
from vram._base._blocks cimport Block


cdef class Ledger:
    cdef _types.Ledger* books
    cdef readonly object settings


cdef class Entry:
    cdef Block* block
    cdef readonly size_t address, size


cdef Entry own(Block* block)
cdef Entry book_entry(Ledger ledger, _types.Request* request)
