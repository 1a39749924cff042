# Cython's view of vram.h.

from libc.stdint cimport uint64_t


cdef extern from "vram.h" nogil:
    enum:
        VRAM_OUT_OF_MEMORY
        VRAM_SYSTEM_ERROR
        VRAM_FORKED
        VRAM_READ
        VRAM_WRITE
        VRAM_SHARED

    ctypedef struct vram_error:
        int kind
        int os_errno
        char text[1024]

    ctypedef struct vram_stats:
        uint64_t size, ram
        uint64_t allocated, peak_allocated, total_allocated
        uint64_t blocks, peak_blocks, total_blocks
        uint64_t reserved, peak_reserved, total_reserved
        uint64_t resident, peak_resident, spilled, bytes_read, bytes_written
        uint64_t hits, misses, wait_nanoseconds
        uint64_t scratch, out_of_memory_errors

    ctypedef struct vram_api:
        void (*retain)(void*) noexcept nogil
        void (*release)(void*) noexcept nogil
        void* (*allocate)(void*, size_t, vram_error*) noexcept nogil
        void* (*allocate_scratch)(void*, size_t, vram_error*) noexcept nogil
        int (*adopt)(void*, vram_error*) noexcept nogil
        void (*free)(void*) noexcept nogil
        int (*check_room)(void*, size_t, vram_error*) noexcept nogil
        char* (*address)(void*) noexcept nogil
        void* (*pool_of)(void*) noexcept nogil
        void* (*find_block)(const char*, size_t) noexcept nogil
        int (*pin)(void*, size_t, size_t, int, vram_error*) noexcept nogil
        void (*unpin)(void*, size_t, size_t, int) noexcept nogil
        void (*trim)(void*) noexcept nogil
        void (*empty_cache)(void*) noexcept nogil
        void (*stats)(void*, vram_stats*) noexcept nogil
        void (*reset_peaks)(void*) noexcept nogil
        void (*reset_totals)(void*) noexcept nogil
