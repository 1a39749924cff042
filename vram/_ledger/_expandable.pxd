from libc.stdint cimport uint32_t

from vram._base._blocks cimport Block
from vram._ledger._types cimport Cache, Ledger, Request

# All need the ledger's lock.
cdef size_t range_size(Ledger* ledger, size_t page, size_t least) noexcept nogil
cdef void list_unmapped(Cache* cache, Block* block) noexcept nogil
cdef Block* best_grown_fit(Cache* cache, Block* block) noexcept nogil
cdef Block* grow(Ledger* ledger, Request* request) noexcept nogil
cdef void unmap(Block* block, uint32_t stack) noexcept nogil
cdef void unmap_free(Cache* cache, uint32_t stack) noexcept nogil
