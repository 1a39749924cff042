"""All of the process's pools: making and destroying them, keeping them whole across a fork, and searching them."""

from libc.stdlib cimport calloc, free
from libc.string cimport strdup

from vram._base cimport _blocks, _os
from vram._pager cimport _arena, _frames, _pager
from vram._base._api cimport vram_range
from vram._pager._arena cimport Arena
from vram._base._blocks cimport Block
from vram._base._os cimport pthread_mutex_lock as lock, pthread_mutex_unlock as unlock

cdef enum:
    LARGEST_FRAME_SHIFT = 21  # a huge page
    SMALLEST_FRAME_SHIFT = 16  # the largest ordinary page of any system
    FEWEST_FRAMES = 8  # frames shrink until the size and the RAM budget both hold this many

cdef Pool* pools = NULL
cdef _os.pthread_mutex_t pools_lock  # taken before any pool's lock


cdef Pool* create(size_t size, size_t ram, size_t spare, const char* spill_dir) noexcept nogil:
    """A retained pool, or NULL if there is no memory for its record."""
    global pools
    cdef Pool* pool = <Pool*>calloc(1, sizeof(Pool))
    if pool == NULL:
        return NULL
    pool.pager.frames.spill_dir = strdup(spill_dir)
    if pool.pager.frames.spill_dir == NULL:
        free(pool)
        return NULL
    _os.pthread_mutex_init(&pool.lock, NULL)
    pool.references = pool.retains = 1
    pool.stats.size, pool.stats.ram = size, ram
    pool.frame_shift = LARGEST_FRAME_SHIFT
    while pool.frame_shift > SMALLEST_FRAME_SHIFT and min(size, ram) >> pool.frame_shift < FEWEST_FRAMES:
        pool.frame_shift -= 1
    _pager.init(&pool.pager, pool.frame_shift, ram, spare)
    pool.nowhere.pool, pool.nowhere.heap = pool, &pool.heaps[0]
    lock(&pools_lock)
    pool.next, pools = pools, pool
    unlock(&pools_lock)
    return pool


cdef void destroy(Pool* pool) noexcept nogil:
    cdef Pool** link = &pools
    cdef Arena* arena
    lock(&pools_lock)
    while link[0] != pool:
        link = &link[0].next
    link[0] = pool.next
    unlock(&pools_lock)
    _pager.destroy(&pool.pager)
    while pool.arenas != NULL:
        arena, pool.arenas = pool.arenas, pool.arenas.next
        _arena.destroy(arena)
    _blocks.clear(&pool.heaps[0])
    _blocks.clear(&pool.heaps[1])
    _os.pthread_mutex_destroy(&pool.lock)
    free(pool.pager.frames.spill_dir)
    free(pool)


cdef void* find_block(const char* start, size_t nbytes) noexcept nogil:
    cdef Block* block = NULL
    cdef Arena* arena
    lock(&pools_lock)
    cdef Pool* pool = pools
    while pool != NULL and block == NULL:
        lock(&pool.lock)
        arena = pool.arenas
        while arena != NULL and block == NULL:
            block = _arena.live_block(arena, start, nbytes)
            arena = arena.next
        arena = pool.imports
        while arena != NULL and block == NULL:
            if arena.first.address <= start and start + nbytes <= arena.first.address + arena.first.size:
                block = arena.first
            arena = arena.next
        unlock(&pool.lock)
        pool = pool.next
    unlock(&pools_lock)
    return block


cdef size_t list_arenas(vram_range* ranges, size_t capacity) noexcept nogil:
    cdef size_t count = 0
    cdef Arena* arena
    lock(&pools_lock)
    cdef Pool* pool = pools
    while pool != NULL:
        lock(&pool.lock)
        arena = pool.arenas
        while arena != NULL:
            if count < capacity:
                ranges[count] = vram_range(arena.base, arena.frame_count << arena.frame_shift)
            count, arena = count + 1, arena.next
        arena = pool.imports
        while arena != NULL:
            if count < capacity:
                ranges[count] = vram_range(arena.first.address, arena.first.size)
            count, arena = count + 1, arena.next
        unlock(&pool.lock)
        pool = pool.next
    unlock(&pools_lock)
    return count


cdef void before_fork() noexcept nogil:
    lock(&pools_lock)
    cdef Pool* pool = pools
    while pool != NULL:
        lock(&pool.lock)
        _pager.stop_threads(&pool.pager)
        pool = pool.next


cdef void after_fork() noexcept nogil:
    cdef Pool* pool = pools
    while pool != NULL:
        unlock(&pool.lock)
        pool = pool.next
    unlock(&pools_lock)


cdef void after_fork_in_child() noexcept nogil:
    cdef Pool* pool = pools
    cdef Arena* arena
    while pool != NULL:
        arena = pool.arenas
        while arena != NULL:
            pool.forked |= _frames.leave_parent(&pool.pager.frames, arena)
            arena = arena.next
        pool = pool.next
    after_fork()


_os.pthread_mutex_init(&pools_lock, NULL)
_os.pthread_atfork(before_fork, after_fork, after_fork_in_child)
