"""Decides which frames are in RAM: pins, the budget, the choice of victims, and writing them out early."""

from libc.stdint cimport uint64_t

from vram._base cimport _os
from vram._pager cimport _io_threads, _frames, _integrity, _page_cache, _prefetch
from vram._base._api cimport VRAM_OVERDRAW, VRAM_SHARED, VRAM_VERIFY_LATER, VRAM_WRITE, vram_error
from vram._pager._arena cimport EMPTY, MAPPED, PRIVATE, SPILLED, Arena, Frame, append, file_offset, in_ram, remove
from vram._pager._next_use cimport next_use, record_use

cdef enum:
    CANDIDATES = 256  # frames considered for eviction, at each end of the idle list
    CACHE_SHARE = 16  # RAM may exceed the peak in use by one part in this many before cached frames are recycled
    MOST_LEAVING = 16
    LEAVING_SHARE = 32  # and about one part in this many of the budget: choosing early is choosing less well
    SMALL_READ_SHARE = 16  # a read of at most one part in this many of a frame gets a copy, not a window


cdef void init(Pager* pager, unsigned frame_shift, size_t ram, size_t spare) noexcept nogil:
    pager.frames.frame_bytes = pager.page_cache.frame_bytes = <size_t>1 << frame_shift
    set_budget(pager, ram, spare)
    # One thread, since a file takes one write at a time.
    _io_threads.init(&pager.writer, _integrity.write_changed, pager.frames.frame_bytes, 1)
    _prefetch.init(&pager.prefetcher, pager.frames.frame_bytes)


cdef void set_budget(Pager* pager, size_t ram, size_t spare) noexcept nogil:
    """`spare` is half of the available memory. With its part of the page cache, the pool may take three quarters."""
    cdef size_t frame_bytes = pager.frames.frame_bytes
    pager.limit, pager.ceiling = ram // frame_bytes, max(ram, spare) // frame_bytes
    pager.page_cache.room = (max(ram, spare + spare // 2) - ram) // frame_bytes


cdef void destroy(Pager* pager) noexcept nogil:
    _io_threads.stop(&pager.writer)
    _prefetch.destroy(&pager.prefetcher)


cdef void stop_threads(Pager* pager) noexcept nogil:
    _io_threads.stop(&pager.writer)
    _io_threads.stop(&pager.prefetcher.readers)


cdef inline size_t evictable(Pager* pager) noexcept nogil:
    return pager.cached.length + pager.leaving.length + pager.idle.length


cdef inline bint unlist(Pager* pager, Frame* frame) noexcept nogil:
    """Take a frame off the idle or leaving list. Returns whether the writer has saved it."""
    if not frame.leaving:
        remove(&pager.idle, frame)
        return False
    remove(&pager.leaving, frame)
    frame.leaving = False
    if not frame.request.submitted:
        return False
    cdef bint saved = _io_threads.take_back(&pager.writer, &frame.request)
    _frames.note_written(&pager.frames, frame)
    return saved


cdef Frame* choose_victim(Pager* pager) noexcept nogil:
    """The idle frame that is expected to wait longest. That is an old one, or in a loop a recent one."""
    cdef Frame* ends[2]
    cdef Frame* victim = pager.idle.oldest
    cdef uint64_t latest = 0, expected
    cdef int side
    ends[0], ends[1] = pager.idle.oldest, pager.idle.newest
    for _ in range(min((pager.idle.length + 1) // 2, <size_t>CANDIDATES)):
        for side in range(2):
            expected = next_use(&ends[side].history, pager.clock)
            if expected > latest:
                latest, victim = expected, ends[side]
        ends[0], ends[1] = ends[0].next, ends[1].prev
    return victim


cdef void write_behind(Pager* pager) noexcept nogil:
    """Choose the next victims now, so that they are written while the caller reads or computes."""
    cdef vram_error ignored  # the eviction will meet it again
    cdef Frame* frame
    cdef size_t most = min(<size_t>MOST_LEAVING, (pager.limit + LEAVING_SHARE - 1) // LEAVING_SHARE)
    pager.writing_out = False
    while pager.idle.length and pager.leaving.length < most:
        frame = choose_victim(pager)
        remove(&pager.idle, frame)
        append(&pager.leaving, frame)
        frame.leaving = True
        if frame.state == PRIVATE and not _frames.prepare_file(&pager.frames, frame, &ignored):
            _io_threads.submit(&pager.writer, &frame.request, frame.arena.fd, file_offset(frame), frame.address)


cdef void drop_cached(Pager* pager, Frame* recipient) noexcept nogil:
    cdef Frame* frame = pager.cached.oldest
    remove(&pager.cached, frame)
    _frames.make_empty(&pager.frames, frame, recipient)


cdef inline int close_window(Pager* pager, Frame* frame, vram_error* error) noexcept nogil:
    """Afterwards a MAPPED frame is PRIVATE, or its window shows nothing but the file, and can be dropped."""
    if frame.state != MAPPED:
        return 0
    if frame.shared:
        return _frames.unshare(&pager.frames, frame, error)
    return _frames.keep_writes(&pager.frames, frame, error)


cdef int evict(Pager* pager, Frame* recipient, vram_error* error) noexcept nogil:
    """Take one unpinned frame out of RAM. There must be one."""
    if pager.cached.length:
        drop_cached(pager, recipient)
        return 0
    cdef Frame* frame = pager.leaving.oldest if pager.leaving.length else choose_victim(pager)
    cdef bint saved = unlist(pager, frame)
    if close_window(pager, frame, error) or (
        frame.state == PRIVATE and not saved and _frames.write_out(&pager.frames, frame, error)
    ):
        append(&pager.idle, frame)
        return -1
    pager.writing_out |= frame.state == PRIVATE
    _frames.make_spilled(&pager.frames, frame, recipient)
    _page_cache.admit(&pager.page_cache, frame, pager.clock)
    _prefetch.expect(&pager.prefetcher, frame, pager.clock)
    return 0


cdef inline void stop_expecting(Pager* pager, Frame* frame) noexcept nogil:
    _prefetch.forget(&pager.prefetcher, frame)
    _page_cache.withdraw(&pager.page_cache, frame)


cdef int shrink(Pager* pager, size_t room, Frame* recipient, vram_error* error) noexcept nogil:
    """Evict until `room` more frames fit the budget, or only pinned ones are left."""
    while pager.frames.resident + room > pager.limit and evictable(pager):
        if evict(pager, recipient if pager.frames.resident + room == pager.limit + 1 else NULL, error):
            return -1
    return 0


cdef int bring_in(Pager* pager, Frame* frame, int mode, bint copying, vram_error* error) noexcept nogil:
    """The frame is not PRIVATE. If it is MAPPED, then no other thread is using it, and a copy is wanted."""
    if frame.state == SPILLED:
        stop_expecting(pager, frame)
    elif close_window(pager, frame, error):
        return -1
    elif frame.state == PRIVATE:
        return 0
    # Half as much again as the ceiling is, by default, three quarters of the machine's available memory.
    if mode & VRAM_OVERDRAW and pager.frames.resident <= pager.ceiling + pager.ceiling // 2:
        if frame.state == SPILLED and not copying:
            return _frames.make_mapped(&pager.frames, frame, error)
        return _frames.make_private(&pager.frames, frame, error)
    if pager.frames.resident >= pager.ceiling and not evictable(pager):
        # One op wants more than the machine can spare. The system pages its windows in and out as it runs.
        if frame.state == SPILLED and _frames.make_mapped(&pager.frames, frame, error):
            return -1
        return _frames.make_shared(&pager.frames, frame, error) if mode & VRAM_WRITE or frame.state == EMPTY else 0
    if frame.state == SPILLED and not copying:
        return shrink(pager, 1, NULL, error) or _frames.make_mapped(&pager.frames, frame, error)
    if pager.cached.length and pager.frames.resident >= pager.peak_live + pager.peak_live // CACHE_SHARE:
        drop_cached(pager, frame)  # so holes between blocks cost address space, not RAM
    elif shrink(pager, frame.state != MAPPED, frame, error):
        return -1
    return _frames.make_private(&pager.frames, frame, error)


cdef inline bint is_ready(Frame* frame, bint copying) noexcept nogil:
    if frame.state != MAPPED:
        return frame.state == PRIVATE
    if frame.shared:
        return frame.pins > 1
    # Replacing the mapping under another thread would break its access, so then use the window.
    return not copying or not (frame.pins == 1 or frame.pinner == _os.thread_id())


cdef void claim(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil:
    """A block is about to hold data on these frames."""
    cdef size_t i
    for i in range(first, last + 1):
        if arena.users[i] == 0 and arena.frames[i].state == PRIVATE:
            remove(&pager.cached, &arena.frames[i])
            append(&pager.idle, &arena.frames[i])
        arena.users[i] += 1


cdef void disown(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil:
    """A block that claimed these frames is gone. What no other block needs is never written or read again."""
    cdef Frame* frame
    cdef size_t i
    for i in range(first, last + 1):
        arena.users[i] -= 1
        frame = &arena.frames[i]
        if arena.users[i] or frame.state == EMPTY:
            continue
        if frame.state == SPILLED:
            stop_expecting(pager, frame)
        else:
            unlist(pager, frame)
        if frame.state == PRIVATE:
            append(&pager.cached, frame)
        else:
            _frames.make_empty(&pager.frames, frame, NULL)
        if frame.on_disk:
            _frames.release_disk(&pager.frames, frame)


cdef int pin(
    Pager* pager, Arena* arena, size_t first, size_t last, size_t nbytes, int mode, vram_error* error
) noexcept nogil:
    """Bring claimed frames into RAM and hold them there, over the budget if nothing else can go.

    Returns whether any of them is a window, or -1.
    """
    cdef size_t reader = 0 if mode & (VRAM_WRITE | VRAM_SHARED) else _os.thread_id(), i
    # A window has to be verified after each use. Nobody can do that for a view, and it would cost far more than a
    # small read. So those get a private copy, as writers do.
    cdef bint copying = not reader or nbytes <= pager.frames.frame_bytes // SMALL_READ_SHARE
    cdef bint verify_now = not mode & VRAM_VERIFY_LATER, windowed = False
    cdef uint64_t waiting_since = 0
    cdef int failure = 0
    cdef Frame* frame
    pager.clock += 1
    for i in range(first, last + 1):  # all first, so that none is evicted to make room for another
        frame = &arena.frames[i]
        if frame.pins == 0 and in_ram(frame.state) and unlist(pager, frame) and not copying:
            _frames.make_spilled(&pager.frames, frame, NULL)  # mapped from the file, it is cheaper to evict
        frame.pins += 1
        frame.arena, frame.address = arena, arena.base + (i << arena.frame_shift)
        record_use(&frame.history, pager.clock)
        pager.hits += in_ram(frame.state)
        if frame.state == SPILLED:
            pager.misses += 1
            if pager.frames.resident + (i - first) < pager.ceiling:
                _prefetch.hurry(&pager.prefetcher, frame)  # so that the frames are read side by side
    for i in range(first, last + 1):
        frame = &arena.frames[i]
        if not is_ready(frame, copying):
            if not waiting_since and (frame.state != EMPTY or needs_eviction(pager, 1)):
                waiting_since = _os.nanoseconds()
            failure = bring_in(pager, frame, mode, copying, error)
            if pager.writing_out and not failure:
                write_behind(pager)
        if frame.state == MAPPED and not frame.shared and not failure:
            failure = _frames.load_window(&pager.frames, frame, fits_machine(pager), verify_now, error)
        if failure:
            unpin(pager, arena, first, last)
            break
        windowed |= frame.state == MAPPED
        frame.pinner = reader if frame.pins == 1 or frame.pinner == reader else 0
        pager.peak_live = max(pager.peak_live, pager.frames.resident - pager.cached.length)
    if waiting_since:
        pager.wait_nanoseconds += _os.nanoseconds() - waiting_since
    if pager.frames.spilled:
        _prefetch.advance(&pager.prefetcher, pager.clock)
    return failure or windowed


cdef int verify(Pager* pager, Arena* arena, size_t first, size_t last, vram_error* error) noexcept nogil:
    """Mark the blocks on these pinned frames if the disk has lost their data."""
    cdef bint any_shared = False
    cdef Frame* frame
    cdef size_t i
    for i in range(first, last + 1):
        frame = &arena.frames[i]
        if frame.shared:
            any_shared = True
        elif frame.state == MAPPED and _integrity.is_due(frame):
            if _frames.load_window(&pager.frames, frame, fits_machine(pager), True, error):
                return -1
    if any_shared:
        _integrity.sync_windows(arena)
    return 0


cdef inline bint fits_machine(Pager* pager) noexcept nogil:
    return pager.frames.resident <= pager.ceiling


cdef inline bint needs_eviction(Pager* pager, size_t room) noexcept nogil:
    return pager.frames.resident - pager.cached.length + room > pager.limit


cdef int unshare_all(Pager* pager, Frame* frame, vram_error* error) noexcept nogil:
    """From `frame` to the end of its list. Data in a shared window has no checksum, so must not stay there."""
    while frame != NULL:
        if frame.shared and _frames.unshare(&pager.frames, frame, error):
            return -1
        frame = frame.next
    return 0


cdef int trim(Pager* pager, vram_error* error) noexcept nogil:
    cdef uint64_t waiting_since = _os.nanoseconds() if needs_eviction(pager, 0) else 0
    cdef int failure = shrink(pager, 0, NULL, error)
    if pager.has_idle_shared and not failure:
        failure = unshare_all(pager, pager.idle.oldest, error) or unshare_all(pager, pager.leaving.oldest, error)
        pager.has_idle_shared = failure
    if waiting_since:
        pager.wait_nanoseconds += _os.nanoseconds() - waiting_since
    return failure


cdef void empty_cache(Pager* pager) noexcept nogil:
    while pager.cached.length:
        drop_cached(pager, NULL)
    pager.peak_live = pager.frames.resident
