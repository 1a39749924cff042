"""The C table of vram.h, and the functions in it that tie a pool's block to a ledger's entry (its `note`)."""

from libc.stdint cimport uint64_t

from vram._ledger cimport _ledger
from vram._pool cimport _pool
from vram._base._api cimport vram_error
from vram._base._blocks cimport Block
from vram._ledger._types cimport Segment

cdef vram_api table


cdef void attach(void* handle, void* entry) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef void* earlier = block.note
    block.note = entry
    if earlier != NULL:
        _ledger.refund(earlier)


cdef int charge(void* ledger, void* block, uint64_t stream, vram_error* error) noexcept nogil:
    cdef void* entry = _ledger.book(ledger, (<Block*>block).requested, stream, error)
    if entry == NULL:
        return -1
    attach(block, entry)
    return 0


cdef void free_block(void* block) noexcept nogil:
    attach(block, NULL)
    _pool.free_block(block)


cdef void record_stream(void* block, uint64_t stream) noexcept nogil:
    cdef Block* entry = <Block*>(<Block*>block).note
    if entry != NULL:
        _ledger.record_stream(entry, stream)


cdef uint64_t ledger_address(void* block) noexcept nogil:
    cdef Block* entry = <Block*>(<Block*>block).note
    return <uint64_t>entry.address if entry != NULL else 0


cdef void* ledger_of(void* block) noexcept nogil:
    cdef Block* entry = <Block*>(<Block*>block).note
    return (<Segment*>entry.segment).ledger if entry != NULL else NULL


cdef size_t nbytes(void* block) noexcept nogil:
    return (<Block*>block).requested


cdef vram_api* api() noexcept nogil:
    return &table


_pool.fill(&table)
_ledger.fill(&table)
table.free, table.attach, table.charge = free_block, attach, charge
table.record_stream, table.ledger_address, table.ledger_of = record_stream, ledger_address, ledger_of
table.nbytes = nbytes
