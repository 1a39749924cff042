"""Notices when the spill file does not give back what was written to it, and marks the blocks that lost data.

Each frame in the file has a checksum. The page cache hides a lost write until it drops the page, which it may do at
any time, even while the page is mapped. So a copy is checked once, as it is read, but a window at every use.

A model that is only read would pay for that on every pass, so a window's check is skipped when two things hold:
- The process has read nothing from any disk since the last check, and the file has not been written.
- The file has been synced without an error. Otherwise the system may fill a dropped page with zeros, with no read.
"""

from libc.errno cimport ENOMEM
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc

from vram._base cimport _os
from vram._pager cimport _arena
from vram._pager._arena cimport Arena, Frame, file_offset
from vram._base._checksum cimport checksum
from vram._pager._io_threads cimport IoRequest

cdef enum:
    PIECE_BYTES = 65536  # the smallest frame
    QUIET_PASSES = 4  # of checks over an unchanged file, which cost about as much as syncing it


cdef inline size_t size_of(Frame* frame) noexcept nogil:
    return <size_t>1 << frame.arena.frame_shift


cdef int write_changed(IoRequest* request, size_t nbytes) noexcept nogil:
    cdef uint64_t current = checksum(request.address, nbytes, 0)
    if current == request.checksum:
        return 0
    cdef int failure = _os.write_file(request.fd, request.offset, request.address, nbytes)
    request.checksum = 0 if failure else current
    return failure


cdef bint restore_length(Frame* frame) noexcept nogil:
    """After a failed read. If the file was truncated, the frame's data is lost, and it gets space for new blocks."""
    if not _os.is_shorter(frame.arena.fd, file_offset(frame) + size_of(frame)):
        return False
    _arena.mark_lost(frame)
    frame.verified_at = 0
    return _os.allocate_space(frame.arena.fd, file_offset(frame), size_of(frame)) == 0


cdef int read_part(Frame* frame, size_t offset, char* target, size_t nbytes) noexcept nogil:
    cdef int failure = _os.read_file(frame.arena.fd, file_offset(frame) + offset, target, nbytes)
    if failure and restore_length(frame):
        failure = _os.read_file(frame.arena.fd, file_offset(frame) + offset, target, nbytes)
    return failure


cdef int read_checksum(Frame* frame, uint64_t* result) noexcept nogil:
    """The checksum of the frame's bytes in the file, read without touching the frame's address."""
    cdef char* piece = <char*>malloc(PIECE_BYTES)
    cdef int failure = ENOMEM if piece == NULL else 0
    cdef size_t done = 0
    result[0] = 0
    while done < size_of(frame) and not failure:
        failure = read_part(frame, done, piece, PIECE_BYTES)
        if not failure:
            result[0] = checksum(piece, PIECE_BYTES, result[0])
        done += PIECE_BYTES
    free(piece)
    return failure


cdef bint matches_file(Frame* frame) noexcept nogil:
    """Whether the frame's address shows what the file should have."""
    return checksum(frame.address, size_of(frame), 0) == frame.checksum


cdef int read_copy(Frame* frame) noexcept nogil:
    """Read the frame from the file into its own memory, and check it."""
    cdef int failure = read_part(frame, 0, frame.address, size_of(frame))
    if not failure and not matches_file(frame):
        _arena.mark_lost(frame)
        frame.checksum = 0
    return failure


cdef inline uint64_t stamp_of(Arena* arena) noexcept nogil:
    return _os.io_stamp(arena.fd) if arena.has_stamps else 0


cdef bint can_skip_check(Frame* frame, uint64_t stamp) noexcept nogil:
    cdef Arena* arena = frame.arena
    if not stamp or stamp != frame.verified_at:
        return False
    if stamp != arena.synced_at:
        arena.quiet_checks = arena.quiet_checks + 1 if stamp == arena.quiet_at else 1
        arena.quiet_at = stamp
        if arena.quiet_checks > QUIET_PASSES * arena.frames_in_file and sync_windows(arena):
            arena.synced_at = stamp
    return stamp == arena.synced_at


cdef bint is_due(Frame* frame) noexcept nogil:
    """Whether `verify_file` may have any work to do."""
    cdef uint64_t synced_at = frame.arena.synced_at
    return not synced_at or frame.verified_at != synced_at or stamp_of(frame.arena) != synced_at


cdef int verify_file(Frame* frame, bint through_window) noexcept nogil:
    """`through_window` is faster, but needs a populated window that no other thread is writing to."""
    cdef uint64_t stamp = stamp_of(frame.arena), found
    cdef int failure
    if can_skip_check(frame, stamp):
        return 0
    if not (through_window and matches_file(frame)):  # a window also differs if it has been written to
        failure = read_checksum(frame, &found)
        if failure:
            return failure
        if found != frame.checksum:
            _arena.mark_lost(frame)
            frame.checksum = found  # so that new blocks can use the frame
    frame.verified_at = stamp
    return 0


cdef bint sync_windows(Arena* arena) noexcept nogil:
    """Sync the file, and return whether that worked.

    Writes through shared windows have no checksum yet, so only the system can report their loss. It does not say
    which write it lost, so all of those frames count as lost.
    """
    cdef size_t i
    arena.unsynced = False
    if _os.sync_file(arena.fd) == 0:
        return True
    arena.has_stamps = False
    for i in range(arena.frames_in_file):
        if arena.frames[i].shared:
            _arena.mark_lost(&arena.frames[i])
    return False


cdef int take_checksum(Frame* frame) noexcept nogil:
    """For a frame that is mapped shared from the file, and that nobody is using."""
    if frame.arena.unsynced:
        sync_windows(frame.arena)
    cdef uint64_t found
    cdef int failure = read_checksum(frame, &found)
    if not failure:
        frame.checksum, frame.verified_at = found, 0
    return failure
