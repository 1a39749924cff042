"""Chooses which spilled frames stay in the system's page cache, once they would fill the machine.

The system would drop the least recently used, which in a loop are the next to be needed.
"""

from libc.stdint cimport uint64_t

from vram._base cimport _os
from vram._pager._arena cimport Frame, append, file_offset, remove
from vram._pager._next_use cimport next_use


cdef void admit(PageCache* cache, Frame* frame, uint64_t now) noexcept nogil:
    """A frame has just been evicted. If there is no room, it or the oldest goes: whichever will wait longer."""
    append(&cache.kept, frame)
    frame.kept = True
    if cache.kept.length <= cache.room:
        return
    if next_use(&cache.kept.oldest.history, now) > next_use(&frame.history, now):
        frame = cache.kept.oldest
    withdraw(cache, frame)
    _os.uncache(frame.arena.fd, file_offset(frame), cache.frame_bytes)


cdef void withdraw(PageCache* cache, Frame* frame) noexcept nogil:
    if frame.kept:
        remove(&cache.kept, frame)
        frame.kept = False
