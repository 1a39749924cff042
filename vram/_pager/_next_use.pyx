"""Predicts when a frame will next be used, from the gaps between its past uses. Time is a count of pins.

Models loop, so the gaps repeat. Least-recently-used is the worst order for a loop that does not fit: it
evicts each frame just before it is needed.
"""

from libc.stdint cimport uint32_t, uint64_t


cdef inline uint32_t gap(UseHistory* history, unsigned age) noexcept nogil:
    return history.gaps[(history.count - 1 - age) % GAPS]


cdef inline bint alike(uint32_t a, uint32_t b) noexcept nogil:
    return max(a, b) - min(a, b) <= max(a, b) // 8


cdef uint32_t next_gap(UseHistory* history) noexcept nogil:
    """What followed the longest earlier match of the latest gaps; the latest gap if nothing matches."""
    cdef unsigned known = min(history.count, <uint64_t>GAPS), shift, length, longest = 0, period = 1
    for shift in range(1, known):
        length = 0
        while shift + length < known and alike(gap(history, length), gap(history, shift + length)):
            length += 1
        if length > longest:
            longest, period = length, shift
    return gap(history, period - 1)


cdef uint64_t next_use(UseHistory* history, uint64_t now) noexcept nogil:
    if history.predicted == 0:
        history.predicted = history.last_use + (next_gap(history) if history.count else 0)
    if history.predicted >= now:
        return history.predicted
    return now + (now - history.predicted)  # overdue: the later it is, the less likely it comes
