"""Recounts a ledger from its records, for the tests. No other thread may use the ledger meanwhile."""

from collections import Counter, defaultdict

from vram._base._api cimport VRAM_SMALL_POOL
from vram._base._blocks cimport Block
from vram._ledger._types cimport PENDING, SMALLEST_BLOCK, UNMAPPED, Cache, Segment, is_cut, is_free
from vram._checks._pool_invariants cimport listed_blocks, require
from vram._ledger._ledger_handles cimport Ledger


cdef list chain(Block* block):
    cdef list blocks = []
    while block != NULL:
        blocks.append((<size_t>block.address, block.size))
        block = block.child[0]
    return blocks


cdef walk(Segment* segment, count, list free_blocks, list unmapped, list pending):
    cdef Block* block = segment.first
    cdef Block* previous = NULL
    cdef size_t offset = 0
    count["segment"] += not segment.page
    while block != NULL:
        require(block.address == segment.first.address + offset and block.prev == previous, "blocks tile the segment")
        require(block.segment == segment and block.size and block.size % SMALLEST_BLOCK == 0, "blocks are aligned")
        if block.flags & UNMAPPED:
            require(segment.page and offset % segment.page == 0 == block.size % segment.page, "pages are whole")
            require(previous == NULL or not previous.flags & UNMAPPED, "unmapped neighbours are merged")
            unmapped.append((<size_t>block.address, block.size))
        elif block.free:
            require(not is_free(previous), "free neighbours are merged")
            free_blocks.append((block.size, <size_t>block.address))
            count["reserved_bytes"] += block.size
            if is_cut(block) and not segment.page:
                count.update(inactive_split=1, inactive_split_bytes=block.size)
        else:
            require(0 < block.requested <= block.size, "a block holds what was asked for")
            count.update(active=1, active_bytes=block.size, requested_bytes=block.requested, reserved_bytes=block.size)
            if block.flags & PENDING:
                pending.append((<size_t>block.address, block.size))
            else:
                count.update(allocation=1, allocated_bytes=block.size)
        offset += block.size
        previous, block = block, block.next


def check(Ledger ledger):
    """Raise AssertionError if the ledger's books are wrong."""
    cdef Segment* segment = ledger.books.segments
    cdef Cache* cache
    counts, free_blocks, unmapped, pending = defaultdict(Counter), defaultdict(list), defaultdict(list), []
    while segment != NULL:
        count = counts["small_pool" if segment.cache.kind == VRAM_SMALL_POOL else "large_pool"]
        walk(segment, count, free_blocks[<size_t>segment.cache], unmapped[<size_t>segment.cache], pending)
        segment = segment.next
    for kind in range(3):
        cache = ledger.books.caches[kind]
        while cache != NULL:
            require(sorted(free_blocks[<size_t>cache]) == listed_blocks(&cache.heap), "the bins hold the free blocks")
            require(sorted(unmapped[<size_t>cache]) == chain(cache.unmapped), "unmapped blocks are listed in order")
            cache = cache.next
    require(sorted(pending) == sorted(chain(ledger.books.pending)), "pending blocks are listed")
    counts["all"] = counts["small_pool"] + counts["large_pool"]
    for name, pools in ledger.stats().items():
        if isinstance(pools, dict) and "all" in pools:
            for pool, stat in pools.items():
                require(stat["current"] == counts[pool][name] <= stat["peak"], f"{name}.{pool} is right")
    cdef size_t room = ledger.books.stats.total - min(ledger.books.context, ledger.books.stats.total)
    require(ledger.books.unlimited or counts["all"]["reserved_bytes"] <= room, "the capacity holds")
