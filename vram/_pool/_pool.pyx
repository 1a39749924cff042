"""One pool: capacity, blocks, arenas and the pager under one lock, behind the C interface of vram.h."""

from libc.errno cimport ENOMEM
from libc.stdint cimport uint8_t
from libc.stdlib cimport free

from vram._base cimport _blocks, _errors, _os
from vram._pager cimport _arena, _pager
from vram._pool cimport _spill_log, _registry
from vram._base._api cimport vram_api, vram_error, vram_stats
from vram._pager._arena cimport CLAIMED, DOOMED, IMPORTED, LOST, SCRATCH, UNCOUNTED, Arena, frame_at
from vram._base._blocks cimport Block, Heap
from vram._base._os cimport peek, poke
from vram._base._os cimport pthread_mutex_lock as lock, pthread_mutex_unlock as unlock

cdef enum:
    SMALL_ARENA_FRAMES = 32
    LARGE_ARENA_FRAMES = 2048


cdef inline size_t aligned(size_t nbytes) noexcept nogil:
    return (nbytes + ALIGNMENT - 1) & ~<size_t>(ALIGNMENT - 1)


cdef inline Pool* owner(Block* block) noexcept nogil:
    return <Pool*>(<Arena*>block.segment).pool


cdef inline void unlock_or_destroy(Pool* pool) noexcept nogil:
    cdef bint unused = pool.references == 0
    unlock(&pool.lock)
    if unused:
        _registry.destroy(pool)


cdef void retain(void* handle) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    pool.references += 1
    pool.retains += 1
    unlock(&pool.lock)


cdef void release(void* handle) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    pool.references -= 1
    pool.retains -= 1
    if pool.retains == 0:  # only its blocks keep it now, and nobody can ask it to empty the cache
        _pager.empty_cache(&pool.pager)
    unlock_or_destroy(pool)


# With the lock held

cdef Block* add_arena(Pool* pool, Heap* heap, size_t size, vram_error* error) noexcept nogil:
    """Address space is free, so take plenty: blocks merge only within an arena, and each has a file."""
    cdef size_t needed = (size + pool.pager.frames.frame_bytes - 1) >> pool.frame_shift, held = 0
    cdef size_t usual = SMALL_ARENA_FRAMES if heap == &pool.heaps[0] else LARGE_ARENA_FRAMES
    cdef Arena* arena = pool.arenas
    while arena != NULL:
        if arena.heap == heap:
            held += arena.frame_count
        arena = arena.next
    usual = min(max(usual, held), 2 * pool.stats.size >> pool.frame_shift)
    cdef int failure = _arena.create(max(needed, usual), pool.frame_shift, &arena)
    if failure and usual > needed:
        failure = _arena.create(needed, pool.frame_shift, &arena)
    if not failure:
        arena.first = _blocks.add_segment(heap, arena, arena.base, arena.frame_count << pool.frame_shift)
        if arena.first != NULL:
            arena.pool, arena.heap, arena.next = pool, heap, pool.arenas
            pool.arenas = arena
            return arena.first
        _arena.destroy(arena)
    _errors.no_host_memory(error, size, failure or ENOMEM)
    return NULL


cdef inline Block* carve(Pool* pool, size_t nbytes, vram_error* error) noexcept nogil:
    cdef size_t size = aligned(nbytes)
    cdef Heap* heap = &pool.heaps[size > pool.pager.frames.frame_bytes // 2]
    cdef Block* block
    cdef size_t added
    if size == 0:
        block = _blocks.new_record(heap)
    else:
        size += ALIGNMENT * (size <= pool.largest_padded)
        block = _blocks.best_fit(heap, size)
        if block == NULL:
            block = add_arena(pool, heap, size, error)
            if block == NULL:
                return NULL
        block = _blocks.take(heap, block, size)
    if block == NULL:
        _errors.no_host_memory(error, sizeof(Block), ENOMEM)
        return NULL
    cdef Arena* arena = <Arena*>block.segment
    if size == 0:
        block.segment = &pool.nowhere
    elif <size_t>(block.address - arena.base) + size > arena.reserved_prefix:
        added = _arena.reserve_frames(arena, block.address, size)
        pool.stats.reserved += added
        pool.stats.total_reserved += added
        pool.stats.peak_reserved = max(pool.stats.peak_reserved, pool.stats.reserved)
    block.requested = nbytes
    pool.references += 1
    return block


cdef void drop_import(Pool* pool, Arena* arena) noexcept nogil:
    cdef Arena** link = &pool.imports
    while link[0] != arena:
        link = &link[0].next
    link[0] = arena.next
    _os.unmap_shared(arena.first.address, arena.first.size)
    _blocks.drop_record(arena.heap, arena.first)
    free(arena)


cdef inline void discard(Pool* pool, Block* block) noexcept nogil:
    cdef Arena* arena = <Arena*>block.segment
    if block.flags & CLAIMED:
        _pager.disown(
            &pool.pager, arena, frame_at(arena, block.address), frame_at(arena, block.address + block.size - 1)
        )
    if block.flags & IMPORTED:
        drop_import(pool, arena)
    elif block.size:
        _blocks.give_back(arena.heap, block)
    else:
        _blocks.drop_record(arena.heap, block)
    pool.references -= 1


cdef inline int admit(Pool* pool, size_t nbytes, vram_error* error) noexcept nogil:
    cdef size_t room = pool.stats.size - pool.stats.allocated
    if nbytes > room or aligned(nbytes) > room:
        return _errors.out_of_memory(error, nbytes, pool.stats.size, pool.stats.allocated)
    return 0


cdef inline void charge(Pool* pool, size_t size) noexcept nogil:
    cdef vram_stats* stats = &pool.stats
    stats.allocated += size
    stats.total_allocated += size
    stats.peak_allocated = max(stats.peak_allocated, stats.allocated)
    stats.blocks += size > 0
    stats.total_blocks += size > 0
    stats.peak_blocks = max(stats.peak_blocks, stats.blocks)


cdef inline void announce_spilling(Pool* pool) noexcept nogil:
    if pool.pager.frames.bytes_written and not pool.has_spilled:
        poke(&pool.has_spilled, True)
        _spill_log.spilling_began(pool.pager.frames.spill_dir, pool.stats.allocated, pool.stats.size, pool.stats.ram)


cdef inline int hold(
    Pool* pool, Block* block, size_t offset, size_t nbytes, int mode, vram_error* error
) noexcept nogil:
    cdef Arena* arena = <Arena*>block.segment
    cdef char* start = block.address + offset
    cdef size_t first, last
    cdef uint8_t flags = block.flags
    cdef int windowed = False
    if pool.forked:
        return _errors.forked(error)
    if nbytes and not flags & IMPORTED:
        if flags & LOST:
            return _errors.data_lost(error, pool.pager.frames.spill_dir)
        if not flags & CLAIMED:
            block.flags |= CLAIMED
            _pager.claim(
                &pool.pager, arena, frame_at(arena, block.address), frame_at(arena, block.address + block.size - 1)
            )
        first, last = frame_at(arena, start), frame_at(arena, start + nbytes - 1)
        if first != last or not _pager.pin_quickly(&pool.pager, &arena.frames[first]):
            windowed = _pager.pin(&pool.pager, arena, first, last, nbytes, mode, error)
            if not flags & CLAIMED:
                block.flags &= ~LOST  # it had no data to lose
            announce_spilling(pool)
            if windowed < 0:
                return -1
            if block.flags & LOST:
                _pager.unpin(&pool.pager, arena, first, last)
                return_to_budget(pool)
                return _errors.data_lost(error, pool.pager.frames.spill_dir)
    block.pins += 1
    return windowed


cdef inline void let_go(Pool* pool, Block* block, size_t offset, size_t nbytes) noexcept nogil:
    cdef Arena* arena = <Arena*>block.segment
    cdef char* start = block.address + offset
    if nbytes and not block.flags & IMPORTED:
        _pager.unpin(&pool.pager, arena, frame_at(arena, start), frame_at(arena, start + nbytes - 1))
    block.pins -= 1


cdef inline int evict_excess(Pool* pool, vram_error* error) noexcept nogil:
    cdef int failure = 0
    if _pager.needs_trim(&pool.pager) and not pool.forked:
        failure = _pager.trim(&pool.pager, error)
        announce_spilling(pool)
    return failure


cdef inline void return_to_budget(Pool* pool) noexcept nogil:
    cdef vram_error ignored  # the data stays in RAM, and the next pin that needs room reports the fault
    evict_excess(pool, &ignored)


cdef void set_budget(Pool* pool, size_t ram, size_t spare) noexcept nogil:
    lock(&pool.lock)
    pool.stats.ram = ram
    _pager.set_budget(&pool.pager, ram, spare)
    return_to_budget(pool)
    unlock(&pool.lock)


# The C interface

cdef void* allocate(void* handle, size_t nbytes, vram_error* error) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    cdef Block* block = NULL
    lock(&pool.lock)
    if admit(pool, nbytes, error):
        pool.stats.out_of_memory_errors += 1
    else:
        block = carve(pool, nbytes, error)
        if block != NULL:
            charge(pool, block.size)
    unlock(&pool.lock)
    return block


cdef void* reserve(void* handle, size_t nbytes, vram_error* error) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    cdef Block* block = carve(pool, nbytes, error)
    if block != NULL:
        block.flags |= UNCOUNTED
    unlock(&pool.lock)
    return block


cdef void* allocate_scratch(void* handle, size_t nbytes, int mode, vram_error* error) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    cdef Block* block = carve(pool, nbytes, error)
    if block != NULL:
        if hold(pool, block, 0, block.size, mode, error) < 0:
            discard(pool, block)
            block = NULL
        else:
            block.flags |= SCRATCH
            pool.stats.scratch += block.size
    unlock(&pool.lock)
    return block


cdef int adopt(void* handle, vram_error* error) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef Pool* pool = owner(block)
    lock(&pool.lock)
    cdef int failure = admit(pool, block.size, error)
    if failure:
        pool.stats.out_of_memory_errors += 1
    else:
        block.flags &= ~SCRATCH
        pool.stats.scratch -= block.size
        charge(pool, block.size)
        let_go(pool, block, 0, block.size)
    unlock(&pool.lock)
    return failure


cdef void free_block(void* handle) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef Pool* pool = owner(block)
    lock(&pool.lock)
    if block.flags & SCRATCH:
        pool.stats.scratch -= block.size
        let_go(pool, block, 0, block.size)
    elif not block.flags & UNCOUNTED:
        pool.stats.allocated -= block.size
        pool.stats.blocks -= block.size > 0
    if block.pins:
        block.flags |= DOOMED
    else:
        discard(pool, block)
    unlock_or_destroy(pool)


cdef int check_room(void* handle, size_t nbytes, vram_error* error) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    cdef int failure = admit(pool, nbytes, error)
    unlock(&pool.lock)
    return failure


cdef char* address(void* block) noexcept nogil:
    return (<Block*>block).address


cdef void* pool_of(void* block) noexcept nogil:
    return owner(<Block*>block)


cdef int pin(void* block, size_t offset, size_t nbytes, int mode, vram_error* error) noexcept nogil:
    cdef Pool* pool = owner(<Block*>block)
    lock(&pool.lock)
    cdef int outcome = hold(pool, <Block*>block, offset, nbytes, mode, error)
    unlock(&pool.lock)
    return outcome


cdef int verify(void* handle, size_t offset, size_t nbytes, vram_error* error) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef Pool* pool = owner(block)
    nbytes = min(nbytes, block.size - offset)
    if nbytes == 0 or not peek(&pool.has_spilled) or block.flags & IMPORTED:
        return 0
    cdef Arena* arena = <Arena*>block.segment
    cdef char* start = block.address + offset
    lock(&pool.lock)
    cdef int failure = _errors.forked(error) if pool.forked else _pager.verify(
        &pool.pager, arena, frame_at(arena, start), frame_at(arena, start + nbytes - 1), error
    )
    if block.flags & LOST:
        failure = _errors.data_lost(error, pool.pager.frames.spill_dir)
    unlock(&pool.lock)
    return failure


cdef void mark_lost(void* handle) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef Pool* pool = owner(block)
    lock(&pool.lock)
    block.flags |= LOST
    unlock(&pool.lock)


cdef void unpin(void* handle, size_t offset, size_t nbytes, int then_trim) noexcept nogil:
    cdef Block* block = <Block*>handle
    cdef Pool* pool = owner(block)
    lock(&pool.lock)
    let_go(pool, block, offset, nbytes)
    if block.pins == 0 and block.flags & DOOMED:
        discard(pool, block)
    if then_trim:
        return_to_budget(pool)
    unlock_or_destroy(pool)


cdef int trim(void* handle, vram_error* error) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    cdef int failure = evict_excess(pool, error)
    unlock(&pool.lock)
    return failure


cdef void empty_cache(void* handle) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    cdef Arena** link = &pool.arenas
    cdef Arena* arena
    lock(&pool.lock)
    _pager.empty_cache(&pool.pager)
    while link[0] != NULL:
        arena = link[0]
        pool.stats.reserved -= _arena.unreserve_free_frames(arena)
        if arena.first.free and arena.first.next == NULL:
            link[0] = arena.next
            _blocks.remove_segment(arena.heap, arena.first)
            _arena.destroy(arena)
        else:
            link = &arena.next
    if pool.references == pool.retains:
        _blocks.clear(&pool.heaps[0])
        _blocks.clear(&pool.heaps[1])
    unlock(&pool.lock)


cdef void read_stats(void* handle, vram_stats* stats) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    stats[0] = pool.stats
    stats.resident = pool.pager.frames.resident << pool.frame_shift
    stats.peak_resident = pool.pager.frames.peak_resident << pool.frame_shift
    stats.spilled = pool.pager.frames.spilled << pool.frame_shift
    stats.bytes_read, stats.bytes_written = pool.pager.frames.bytes_read, pool.pager.frames.bytes_written
    stats.hits, stats.misses, stats.wait_nanoseconds = pool.pager.hits, pool.pager.misses, pool.pager.wait_nanoseconds
    unlock(&pool.lock)


cdef void reset_peaks(void* handle) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    pool.stats.peak_allocated, pool.stats.peak_blocks = pool.stats.allocated, pool.stats.blocks
    pool.stats.peak_reserved, pool.pager.frames.peak_resident = pool.stats.reserved, pool.pager.frames.resident
    unlock(&pool.lock)


cdef void reset_totals(void* handle) noexcept nogil:
    cdef Pool* pool = <Pool*>handle
    lock(&pool.lock)
    pool.stats.total_allocated, pool.stats.total_blocks = pool.stats.allocated, pool.stats.blocks
    pool.stats.total_reserved, pool.stats.out_of_memory_errors = pool.stats.reserved, 0
    unlock(&pool.lock)


cdef void fill(vram_api* table) noexcept nogil:
    table.retain, table.release = retain, release
    table.allocate, table.allocate_scratch, table.adopt = allocate, allocate_scratch, adopt
    table.check_room, table.reserve = check_room, reserve
    table.address, table.pool_of, table.find_block = address, pool_of, _registry.find_block
    table.list_arenas = _registry.list_arenas
    table.pin, table.unpin, table.trim = pin, unpin, trim
    table.verify, table.mark_lost = verify, mark_lost
    table.empty_cache, table.stats = empty_cache, read_stats
    table.reset_peaks, table.reset_totals = reset_peaks, reset_totals
