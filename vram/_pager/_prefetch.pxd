from libc.stdint cimport uint64_t

from vram._pager._arena cimport Frame
from vram._pager._io_threads cimport IoThreads

cdef enum:
    AHEAD = 64  # frames that may have been fetched and not yet used


cdef struct Prefetcher:
    IoThreads readers
    Frame** waiting  # a binary heap by `due`, from index 1
    size_t count, capacity
    Frame* ahead[AHEAD]  # a ring; NULL where the frame has been used
    size_t oldest, newest


# The caller holds the pool's lock. All frames are SPILLED.
cdef void init(Prefetcher* prefetcher, size_t frame_bytes) noexcept nogil
cdef void destroy(Prefetcher* prefetcher) noexcept nogil
cdef void expect(Prefetcher* prefetcher, Frame* frame, uint64_t now) noexcept nogil
cdef void hurry(Prefetcher* prefetcher, Frame* frame) noexcept nogil
cdef void forget(Prefetcher* prefetcher, Frame* frame) noexcept nogil
cdef void advance(Prefetcher* prefetcher, uint64_t now) noexcept nogil
