from libc.stdint cimport uint64_t

from vram._base._api cimport vram_error
from vram._pager._arena cimport PRIVATE, Arena, Frame, FrameList, append, in_ram, remove
from vram._pager._io_threads cimport IoThreads
from vram._pager._frames cimport Frames
from vram._pager._page_cache cimport PageCache
from vram._pager._prefetch cimport Prefetcher
from vram._pager._next_use cimport record_use


cdef struct Pager:
    Frames frames
    # Counts of frames:
    size_t limit  # that may be resident
    size_t ceiling  # that pins may take it to, before further ones are served from the file
    size_t peak_live  # resident and in use, since the cache was last emptied
    # Each resident frame with no pin is in one of these.
    FrameList idle  # in use
    FrameList leaving  # in use, and next to be evicted; the writer is saving the PRIVATE ones
    FrameList cached  # not in use: warm memory for the next block
    bint writing_out  # an eviction has needed a write since `leaving` was last filled
    bint has_idle_shared  # a shared window has been unpinned since the last trim
    uint64_t clock
    uint64_t hits, misses, wait_nanoseconds
    IoThreads writer
    Prefetcher prefetcher
    PageCache page_cache


# The caller holds the pool's lock. Frame ranges include both ends.
cdef void init(Pager* pager, unsigned frame_shift, size_t ram, size_t spare) noexcept nogil
cdef void set_budget(Pager* pager, size_t ram, size_t spare) noexcept nogil
cdef void destroy(Pager* pager) noexcept nogil
cdef void stop_threads(Pager* pager) noexcept nogil
cdef void claim(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil
cdef void disown(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil
cdef int pin(
    Pager* pager, Arena* arena, size_t first, size_t last, size_t nbytes, int mode, vram_error* error
) noexcept nogil
cdef int verify(Pager* pager, Arena* arena, size_t first, size_t last, vram_error* error) noexcept nogil
cdef int trim(Pager* pager, vram_error* error) noexcept nogil
cdef void empty_cache(Pager* pager) noexcept nogil


cdef inline bint needs_trim(Pager* pager) noexcept nogil:
    return pager.frames.resident > pager.limit or pager.has_idle_shared


cdef inline bint pin_quickly(Pager* pager, Frame* frame) noexcept nogil:
    """The fast path of `pin`, for a frame that is in RAM and ready: only counters change."""
    if frame.state != PRIVATE or frame.leaving or pager.frames.spilled:
        return False
    if frame.pins == 0:
        remove(&pager.idle, frame)
    frame.pins += 1
    pager.clock += 1
    pager.hits += 1
    record_use(&frame.history, pager.clock)
    pager.peak_live = max(pager.peak_live, pager.frames.resident - pager.cached.length)
    return True


cdef inline void unpin(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil:
    cdef Frame* frame
    cdef size_t i
    for i in range(first, last + 1):
        frame = &arena.frames[i]
        frame.pins -= 1
        if frame.shared:
            arena.unsynced = pager.has_idle_shared = True
        if frame.pins == 0 and in_ram(frame.state):
            append(&pager.idle, frame)
