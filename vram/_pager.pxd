from libc.stdint cimport uint64_t

from vram._api cimport vram_error
from vram._arena cimport Arena, Frame


cdef struct FrameList:
    Frame* oldest
    Frame* newest
    size_t length


cdef struct Pager:
    char* spill_dir
    size_t frame_bytes
    # Counts of frames:
    size_t limit  # that may be resident
    size_t resident, peak_resident  # PRIVATE or MAPPED
    size_t peak_live  # resident and in use, since the cache was last emptied
    size_t spilled
    size_t moved
    FrameList idle  # resident, in use and not pinned
    FrameList cached  # PRIVATE and not in use: warm memory for the next block
    uint64_t clock
    uint64_t bytes_read, bytes_written


# The caller holds the pool's lock. Frame ranges include both ends.
cdef void claim(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil
cdef void disown(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil
cdef int pin(Pager* pager, Arena* arena, size_t first, size_t last, int mode, vram_error* error) noexcept nogil
cdef void unpin(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil
cdef int trim(Pager* pager, vram_error* error) noexcept nogil
cdef void empty_cache(Pager* pager) noexcept nogil
cdef bint leave_parent(Pager* pager, Arena* arena) noexcept nogil
