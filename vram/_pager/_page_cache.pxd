from libc.stdint cimport uint64_t

from vram._pager._arena cimport Frame, FrameList


cdef struct PageCache:
    FrameList kept  # spilled frames that were left in it, in the order of their eviction
    size_t room, frame_bytes


# The caller holds the pool's lock.
cdef void admit(PageCache* cache, Frame* frame, uint64_t now) noexcept nogil
cdef void withdraw(PageCache* cache, Frame* frame) noexcept nogil
