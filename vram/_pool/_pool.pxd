from vram._base._api cimport vram_api
from vram._pool._registry cimport Pool

cdef enum:
    ALIGNMENT = 64  # that of torch's CPU allocator: kernels choose their code, and so their rounding, by it


cdef void set_budget(Pool* pool, size_t ram, size_t spare) noexcept nogil
cdef void free_block(void* block) noexcept nogil
cdef void fill(vram_api* table) noexcept nogil
