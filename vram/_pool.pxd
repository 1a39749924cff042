from vram._api cimport vram_api
from vram._registry cimport Pool

cdef enum:
    ALIGNMENT = 64  # that of torch's CPU allocator: kernels choose their code, and so their rounding, by it

cdef enum:  # Block.flags
    SCRATCH = 1
    CLAIMED = 2  # has been pinned, so its frames count it as a user
    DOOMED = 4  # freed while pinned


cdef void set_budget(Pool* pool, size_t ram, size_t spare) noexcept nogil
cdef void free_block(void* block) noexcept nogil
cdef void fill(vram_api* table) noexcept nogil
