"""Which frames are in RAM and which on disk.

    EMPTY --pin--> PRIVATE --evict--> SPILLED <--evict, read--> MAPPED
                      ^------------------'--------write-----------'

There is no dirty bit to get wrong. A PRIVATE frame is always written out, and the other two states are
shared windows on the spill file, so a write that nobody declared lands in the file.
"""

from libc.stdint cimport uint64_t

from vram cimport _errors, _os
from vram._api cimport VRAM_READ, VRAM_WRITE, vram_error
from vram._arena cimport EMPTY, MAPPED, PRIVATE, SPILLED, Arena, Frame, State
from vram._reuse cimport next_use, record_use

cdef enum:
    CANDIDATES = 256  # frames considered for eviction, at each end of the idle list
    MOST_MOVED = 8192  # each costs up to two of the process's 65,530 mappings
    CACHE_SHARE = 16  # RAM may exceed the peak in use by one part in this many before cached frames are recycled


cdef inline void append(FrameList* frames, Frame* frame) noexcept nogil:
    frame.prev, frame.next = frames.newest, NULL
    if frames.newest != NULL:
        frames.newest.next = frame
    else:
        frames.oldest = frame
    frames.newest = frame
    frames.length += 1


cdef inline void remove(FrameList* frames, Frame* frame) noexcept nogil:
    if frame.prev != NULL:
        frame.prev.next = frame.next
    else:
        frames.oldest = frame.next
    if frame.next != NULL:
        frame.next.prev = frame.prev
    else:
        frames.newest = frame.prev
    frames.length -= 1


cdef inline bint in_ram(State state) noexcept nogil:
    return state == PRIVATE or state == MAPPED


cdef inline size_t file_offset(Frame* frame) noexcept nogil:
    return frame.address - frame.arena.base


cdef void set_state(Pager* pager, Frame* frame, State state) noexcept nogil:
    pager.resident += <int>in_ram(state) - <int>in_ram(frame.state)
    pager.spilled += <int>(state == SPILLED) - <int>(frame.state == SPILLED)
    pager.peak_resident = max(pager.peak_resident, pager.resident)
    frame.state = state


cdef void set_mapping(Pager* pager, Frame* frame, bint windowed, bint moved) noexcept nogil:
    pager.moved += <int>moved - <int>frame.moved
    frame.windowed, frame.moved = windowed, moved


cdef int show_memory(Pager* pager, Frame* frame) noexcept nogil:
    cdef int failure = _os.map_memory(frame.address, pager.frame_bytes)
    if not failure:
        set_mapping(pager, frame, False, False)
    return failure


cdef int show_file(Pager* pager, Frame* frame) noexcept nogil:
    cdef int failure = _os.map_file(frame.address, pager.frame_bytes, frame.arena.fd, file_offset(frame), True)
    if not failure:
        set_mapping(pager, frame, True, False)
    return failure


cdef void bequeath(Pager* pager, Frame* frame, Frame* heir) noexcept nogil:
    """Pass a frame's memory on, which spares the system clearing a new page for `heir`."""
    if heir != NULL and pager.moved < MOST_MOVED and _os.move_pages(frame.address, heir.address, pager.frame_bytes):
        set_mapping(pager, heir, False, True)


cdef void drop_cached(Pager* pager, Frame* heir) noexcept nogil:
    cdef Frame* frame = pager.cached.oldest
    remove(&pager.cached, frame)
    bequeath(pager, frame, heir)
    show_memory(pager, frame)
    set_state(pager, frame, EMPTY)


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


cdef int write_out(Pager* pager, Frame* frame, vram_error* error) noexcept nogil:
    cdef Arena* arena = frame.arena
    cdef int failure = _os.open_spill_file(pager.spill_dir, &arena.fd) if arena.fd < 0 else 0
    if failure:
        return _errors.spill_failed(error, "create", pager.spill_dir, failure)
    frame.on_disk = True  # even a failed write may have taken space
    failure = _os.write_file(arena.fd, file_offset(frame), frame.address, pager.frame_bytes)
    if failure:
        return _errors.spill_failed(error, "write", pager.spill_dir, failure)
    pager.bytes_written += pager.frame_bytes
    return 0


cdef int evict(Pager* pager, Frame* heir, vram_error* error) noexcept nogil:
    """Take one unpinned frame out of RAM. There must be one."""
    if pager.cached.length:
        drop_cached(pager, heir)
        return 0
    cdef Frame* frame = choose_victim(pager)
    if frame.state == MAPPED:
        _os.depopulate(frame.address, pager.frame_bytes, frame.arena.fd, file_offset(frame))
    else:
        if write_out(pager, frame, error):
            return -1
        bequeath(pager, frame, heir)
        show_file(pager, frame)  # if this fails the file still has the data, and the next pin tries again
    remove(&pager.idle, frame)
    set_state(pager, frame, SPILLED)
    return 0


cdef int shrink(Pager* pager, size_t room, Frame* heir, vram_error* error) noexcept nogil:
    """Evict until `room` more frames fit the budget, or only pinned ones are left."""
    while pager.resident + room > pager.limit and pager.cached.length + pager.idle.length:
        if evict(pager, heir if pager.resident + room == pager.limit + 1 else NULL, error):
            return -1
    return 0


cdef int make_private(Pager* pager, Frame* frame, vram_error* error) noexcept nogil:
    cdef int failure = 0
    if pager.cached.length and pager.resident >= pager.peak_live + pager.peak_live // CACHE_SHARE:
        drop_cached(pager, frame)  # so holes between blocks cost address space, not RAM
    elif shrink(pager, frame.state != MAPPED, frame, error):
        return -1
    if frame.windowed:
        failure = show_memory(pager, frame)
        if failure:
            return _errors.no_host_memory(error, pager.frame_bytes, failure)
    if frame.state != EMPTY:
        failure = _os.read_file(frame.arena.fd, file_offset(frame), frame.address, pager.frame_bytes)
        if failure:
            if show_file(pager, frame):
                set_state(pager, frame, SPILLED)
            return _errors.spill_failed(error, "read", pager.spill_dir, failure)
        if frame.state == SPILLED:
            pager.bytes_read += pager.frame_bytes
    set_state(pager, frame, PRIVATE)
    return 0


cdef int make_mapped(Pager* pager, Frame* frame, vram_error* error) noexcept nogil:
    if shrink(pager, 1, NULL, error):
        return -1
    cdef int failure = 0 if frame.windowed else show_file(pager, frame)
    if not failure:
        failure = _os.populate(frame.address, pager.frame_bytes)
    if failure:
        return _errors.spill_failed(error, "read", pager.spill_dir, failure)
    pager.bytes_read += pager.frame_bytes
    set_state(pager, frame, MAPPED)
    return 0


cdef inline int bring_in(Pager* pager, Frame* frame, bint writing, vram_error* error) noexcept nogil:
    if frame.state == PRIVATE:
        return 0
    if frame.state == MAPPED:
        # Replacing the mapping under another thread would break its access, so then write through the window.
        if writing and (frame.pins == 1 or frame.pinner == _os.thread_id()):
            return make_private(pager, frame, error)
        return 0
    if frame.state == SPILLED and not writing:
        return make_mapped(pager, frame, error)
    return make_private(pager, frame, error)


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
        if in_ram(frame.state):
            remove(&pager.idle, frame)
        if frame.state == PRIVATE:
            append(&pager.cached, frame)
        else:
            show_memory(pager, frame)
            set_state(pager, frame, EMPTY)
        if frame.on_disk:
            _os.punch_hole(arena.fd, file_offset(frame), pager.frame_bytes)
            frame.on_disk = False


cdef int pin(Pager* pager, Arena* arena, size_t first, size_t last, int mode, vram_error* error) noexcept nogil:
    """Bring claimed frames into RAM and hold them there, over the budget if nothing else can go."""
    cdef size_t reader = _os.thread_id() if mode == VRAM_READ else 0, i
    cdef Frame* frame
    pager.clock += 1
    for i in range(first, last + 1):  # all first, so that none is evicted to make room for another
        frame = &arena.frames[i]
        if frame.pins == 0 and in_ram(frame.state):
            remove(&pager.idle, frame)
        frame.pins += 1
        frame.arena, frame.address = arena, arena.base + (i << arena.frame_shift)
        record_use(&frame.history, pager.clock)
    for i in range(first, last + 1):
        frame = &arena.frames[i]
        if bring_in(pager, frame, mode & VRAM_WRITE, error):
            unpin(pager, arena, first, last)
            return -1
        frame.pinner = reader if frame.pins == 1 or frame.pinner == reader else 0
        pager.peak_live = max(pager.peak_live, pager.resident - pager.cached.length)
    return 0


cdef void unpin(Pager* pager, Arena* arena, size_t first, size_t last) noexcept nogil:
    cdef Frame* frame
    cdef size_t i
    for i in range(first, last + 1):
        frame = &arena.frames[i]
        frame.pins -= 1
        if frame.pins == 0 and in_ram(frame.state):
            append(&pager.idle, frame)


cdef int trim(Pager* pager, vram_error* error) noexcept nogil:
    return shrink(pager, 0, NULL, error)


cdef void empty_cache(Pager* pager) noexcept nogil:
    while pager.cached.length:
        drop_cached(pager, NULL)
    pager.peak_live = pager.resident


cdef bint leave_parent(Pager* pager, Arena* arena) noexcept nogil:
    """In a forked child, give up the spill file. Returns whether any of the arena's data was only there."""
    cdef bint needed = False
    cdef Frame* frame
    cdef size_t i
    if arena.fd < 0:
        return False
    for i in range(arena.frame_count):
        frame = &arena.frames[i]
        if frame.windowed:
            _os.map_file(frame.address, pager.frame_bytes, arena.fd, file_offset(frame), False)
        if frame.on_disk:
            frame.on_disk = False
            needed |= frame.state != PRIVATE
    _os.close_file(arena.fd)
    arena.fd = -1
    return needed
