from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    GAPS = 32


cdef struct UseHistory:
    uint64_t last_use  # 0: never used
    uint64_t predicted  # 0: not worked out since the last use
    uint64_t count  # gaps recorded so far; the ring keeps the latest
    uint32_t gaps[GAPS]


cdef inline void record_use(UseHistory* history, uint64_t now) noexcept nogil:
    if history.last_use:
        history.gaps[history.count % GAPS] = <uint32_t>min(now - history.last_use, <uint64_t>0xFFFFFFFF)
        history.count += 1
    history.last_use = now
    history.predicted = 0


cdef uint64_t next_use(UseHistory* history, uint64_t now) noexcept nogil
