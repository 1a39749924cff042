from vram._base._api cimport vram_error
from vram._ledger._types cimport Ledger

cdef void out_of_memory(vram_error* error, Ledger* ledger, size_t tried, bint rejected) noexcept nogil
cdef void over_an_exabyte(vram_error* error) noexcept nogil
