# Cython's view of vram.h.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "vram.h" nogil:
    enum:
        VRAM_OUT_OF_MEMORY
        VRAM_SYSTEM_ERROR
        VRAM_FORKED
        VRAM_READ
        VRAM_WRITE
        VRAM_SHARED
        VRAM_VERIFY_LATER
        VRAM_OVERDRAW
        VRAM_ALL
        VRAM_SMALL_POOL
        VRAM_LARGE_POOL
        VRAM_HELD
        VRAM_LENDS
        VRAM_UNCUT

    const uint64_t VRAM_UNBOOKED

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

    ctypedef struct vram_stat:
        int64_t current, peak, allocated, freed

    ctypedef struct vram_ledger_stats:
        vram_stat allocation[3]
        vram_stat segment[3]
        vram_stat active[3]
        vram_stat inactive_split[3]
        vram_stat allocated_bytes[3]
        vram_stat reserved_bytes[3]
        vram_stat active_bytes[3]
        vram_stat inactive_split_bytes[3]
        vram_stat requested_bytes[3]
        vram_stat oversize_allocations, oversize_segments
        int64_t num_alloc_retries, num_ooms, num_oom_rejections, num_sync_all_streams, num_device_alloc, num_device_free
        int64_t max_split_size
        uint64_t total, driver_free

    ctypedef void (*vram_listener)(void*, void*, int64_t, size_t, size_t) noexcept nogil

    ctypedef uint64_t (*vram_router)(void*, uint64_t) noexcept nogil

    ctypedef struct vram_location:
        uint64_t private_pool, segment_address, segment_size, address, size

    ctypedef struct vram_range:
        const char* address
        size_t nbytes

    ctypedef struct vram_api:
        void (*retain)(void*) noexcept nogil
        void (*release)(void*) noexcept nogil
        void* (*allocate)(void*, size_t, vram_error*) noexcept nogil
        void* (*allocate_scratch)(void*, size_t, int, vram_error*) noexcept nogil
        int (*adopt)(void*, vram_error*) noexcept nogil
        void (*free)(void*) noexcept nogil
        int (*check_room)(void*, size_t, vram_error*) noexcept nogil
        char* (*address)(void*) noexcept nogil
        void* (*pool_of)(void*) noexcept nogil
        void* (*find_block)(const char*, size_t) noexcept nogil
        int (*pin)(void*, size_t, size_t, int, vram_error*) noexcept nogil
        void (*unpin)(void*, size_t, size_t, int) noexcept nogil
        int (*trim)(void*, vram_error*) noexcept nogil
        int (*verify)(void*, size_t, size_t, vram_error*) noexcept nogil
        void (*mark_lost)(void*) noexcept nogil
        void (*empty_cache)(void*) noexcept nogil
        void (*stats)(void*, vram_stats*) noexcept nogil
        void (*reset_peaks)(void*) noexcept nogil
        void (*reset_totals)(void*) noexcept nogil
        void* (*book)(void*, size_t, uint64_t, vram_error*) noexcept nogil
        void (*refund)(void*) noexcept nogil
        void (*attach)(void*, void*) noexcept nogil
        int (*charge)(void*, void*, uint64_t, vram_error*) noexcept nogil
        int (*ledger_room)(void*, size_t, uint64_t, vram_error*) noexcept nogil
        void (*record_stream)(void*, uint64_t) noexcept nogil
        uint64_t (*ledger_address)(void*) noexcept nogil
        void (*ledger_empty_cache)(void*) noexcept nogil
        void (*ledger_stats)(void*, vram_ledger_stats*) noexcept nogil
        void (*ledger_reset_peaks)(void*) noexcept nogil
        void (*ledger_reset_totals)(void*) noexcept nogil
        void (*watch_ledgers)(vram_listener) noexcept nogil
        size_t (*nbytes)(void*) noexcept nogil
        void* (*reserve)(void*, size_t, vram_error*) noexcept nogil
        void (*route_ledgers)(vram_router) noexcept nogil
        int (*set_private_pool)(void*, uint64_t, int, vram_error*) noexcept nogil
        void (*empty_private_pool)(void*, uint64_t) noexcept nogil
        void (*count_capture)(void*, int) noexcept nogil
        void (*locate)(void*, vram_location*) noexcept nogil
        void* (*book_at)(void*, uint64_t, size_t, size_t, vram_error*) noexcept nogil
        void (*record_entry_stream)(void*, uint64_t) noexcept nogil
        size_t (*list_arenas)(vram_range*, size_t) noexcept nogil
        void* (*ledger_of)(void*) noexcept nogil
