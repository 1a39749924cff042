from libc.stdint cimport uint64_t


# `nbytes` is a multiple of 512. Data may come in pieces: pass 0 for the first, and then the result so far.
# The result is never 0, which is left to mean "unknown".
cdef uint64_t checksum(const char* data, size_t nbytes, uint64_t so_far) noexcept nogil
