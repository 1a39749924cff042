from vram._pager._arena cimport Arena, Frame
from vram._pager._io_threads cimport IoRequest


# Writes a frame unless `request.checksum` shows that the file has it, and leaves the new checksum there. Needs no lock.
cdef int write_changed(IoRequest* request, size_t nbytes) noexcept nogil

# The caller holds the pool's lock. Finding a loss is no failure: it marks the blocks, whose next use raises.
# A function that returns int gives 0 or the errno of a read.
cdef bint restore_length(Frame* frame) noexcept nogil
cdef int read_copy(Frame* frame) noexcept nogil
cdef bint is_due(Frame* frame) noexcept nogil
cdef int verify_file(Frame* frame, bint through_window) noexcept nogil
cdef bint matches_file(Frame* frame) noexcept nogil
cdef bint sync_windows(Arena* arena) noexcept nogil
cdef int take_checksum(Frame* frame) noexcept nogil
