"""Reads spilled frames into the system's page cache, in the order in which they are predicted to be needed.

They stay unmapped there, so a prefetch takes nothing from the RAM budget, and a wrong one costs only disk time.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, realloc

from vram._base cimport _os
from vram._pager cimport _io_threads
from vram._pager._arena cimport Frame, file_offset
from vram._pager._io_threads cimport MOST_THREADS, IoRequest
from vram._pager._next_use cimport next_use

cdef enum:
    PATIENCE = 64  # pins by which a frame may be late before its prediction is given up


cdef int read_ahead(IoRequest* request, size_t nbytes) noexcept nogil:
    # Through the window, because a fault there reads a huge page, where posix_fadvise reads small ones.
    cdef int failure = _os.populate(request.address, nbytes)
    _os.depopulate(request.address, nbytes, request.fd, request.offset)
    return failure


cdef void init(Prefetcher* prefetcher, size_t frame_bytes) noexcept nogil:
    _io_threads.init(&prefetcher.readers, read_ahead, frame_bytes, MOST_THREADS)


cdef void destroy(Prefetcher* prefetcher) noexcept nogil:
    _io_threads.stop(&prefetcher.readers)
    free(prefetcher.waiting)


cdef void place(Prefetcher* prefetcher, Frame* frame, size_t hole) noexcept nogil:
    """Put a frame into the heap, by moving the hole up or down to where it belongs."""
    cdef Frame** heap = prefetcher.waiting
    cdef size_t other
    while True:
        other = hole // 2
        if other == 0 or heap[other].due <= frame.due:
            other = 2 * hole
            other += other < prefetcher.count and heap[other + 1].due < heap[other].due
            if other > prefetcher.count or heap[other].due >= frame.due:
                break
        heap[hole] = heap[other]
        heap[hole].waiting_at = hole
        hole = other
    heap[hole] = frame
    frame.waiting_at = hole


cdef void stop_waiting(Prefetcher* prefetcher, Frame* frame) noexcept nogil:
    cdef Frame* last = prefetcher.waiting[prefetcher.count]
    prefetcher.count -= 1
    if last != frame:
        place(prefetcher, last, frame.waiting_at)
    frame.waiting_at = 0


cdef void expect(Prefetcher* prefetcher, Frame* frame, uint64_t now) noexcept nogil:
    """A frame has just been evicted."""
    cdef void* larger
    if frame.history.count == 0:
        return
    if prefetcher.count + 1 >= prefetcher.capacity:
        larger = realloc(prefetcher.waiting, (2 * prefetcher.capacity + 64) * sizeof(Frame*))
        if larger == NULL:
            return
        prefetcher.waiting, prefetcher.capacity = <Frame**>larger, 2 * prefetcher.capacity + 64
    frame.due = next_use(&frame.history, now)
    prefetcher.count += 1
    place(prefetcher, frame, prefetcher.count)


cdef void fetch(Prefetcher* prefetcher, Frame* frame) noexcept nogil:
    """Start reading a frame, unless that has begun or the page cache has it."""
    if not frame.request.submitted and frame.arena.windowed[frame - frame.arena.frames] and _os.is_cold(frame.address):
        _io_threads.submit(&prefetcher.readers, &frame.request, frame.arena.fd, file_offset(frame), frame.address)


cdef void hurry(Prefetcher* prefetcher, Frame* frame) noexcept nogil:
    """A frame is about to be needed."""
    cdef bint found_cached = frame.ahead_at and not frame.request.submitted
    cdef size_t i
    fetch(prefetcher, frame)
    if found_cached and frame.request.submitted:  # the system has dropped it since, and perhaps the next ones too
        for i in range(prefetcher.oldest, prefetcher.newest):
            if prefetcher.ahead[i % AHEAD] != NULL:
                fetch(prefetcher, prefetcher.ahead[i % AHEAD])


cdef void forget(Prefetcher* prefetcher, Frame* frame) noexcept nogil:
    """A frame is needed now, or never again. On return no thread is reading it."""
    if frame.waiting_at:
        stop_waiting(prefetcher, frame)
    if frame.ahead_at:
        prefetcher.ahead[frame.ahead_at - 1] = NULL
        frame.ahead_at = 0
    _io_threads.take_back(&prefetcher.readers, &frame.request)


cdef void advance(Prefetcher* prefetcher, uint64_t now) noexcept nogil:
    cdef Frame* frame
    while prefetcher.oldest < prefetcher.newest:
        frame = prefetcher.ahead[prefetcher.oldest % AHEAD]
        if frame != NULL:
            if frame.due + PATIENCE >= now:
                break
            forget(prefetcher, frame)
        prefetcher.oldest += 1
    while prefetcher.count and prefetcher.newest - prefetcher.oldest < AHEAD:
        frame = prefetcher.waiting[1]
        stop_waiting(prefetcher, frame)
        if frame.due + PATIENCE >= now:
            frame.ahead_at = prefetcher.newest % AHEAD + 1
            prefetcher.ahead[frame.ahead_at - 1] = frame
            prefetcher.newest += 1
            fetch(prefetcher, frame)
