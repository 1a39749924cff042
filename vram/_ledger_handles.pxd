from vram cimport _books
from vram._blocks cimport Block


cdef class Ledger:
    cdef _books.Ledger* books
    cdef readonly object settings


cdef class Entry:
    cdef Block* block
    cdef readonly size_t address, size


cdef Entry own(Block* block)
cdef Entry book_entry(Ledger ledger, _books.Request* request)
