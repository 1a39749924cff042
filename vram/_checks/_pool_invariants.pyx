"""Recounts a pool from its records, for the tests. No other thread may use the pool meanwhile."""

from collections import Counter

from vram._pager._arena cimport (
    CLAIMED, DOOMED, EMPTY, MAPPED, PRIVATE, SCRATCH, SPILLED, Arena, Frame, FrameList, frame_at
)
from vram._base._blocks cimport BINS, Block, Heap
from vram._handles cimport PoolHandle
from vram._pool._pool cimport ALIGNMENT
from vram._pool._registry cimport Pool
from vram._pager._prefetch cimport AHEAD, Prefetcher


cdef require(bint holds, str invariant):
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")


cdef list tree(Block* node, Block* parent, size_t index):
    if node == NULL:
        return []
    require(node.parent == parent and node.bin == index and node.free, "a listed block is free and knows its place")
    return tree(node.child[0], node, index) + [(node.size, <size_t>node.address)] + tree(node.child[1], node, index)


cdef list listed_blocks(Heap* heap):
    cdef size_t i
    cdef list blocks = []
    for i in range(<size_t>BINS):
        require((heap.used_bins[i // 64] >> i % 64) & 1 == (heap.bins[i] != NULL), "the bitmap shows the bins")
        require((heap.used_words >> i // 64) & 1 == (heap.used_bins[i // 64] != 0), "the summary shows the bitmap")
        blocks += tree(heap.bins[i], NULL, i)
    require(blocks == sorted(blocks), "free blocks are ordered by size and address")
    return blocks


cdef list listed_frames(FrameList* frames):
    cdef list found = []
    cdef Frame* frame = frames.oldest
    cdef Frame* previous = NULL
    while frame != NULL:
        require(frame.prev == previous, "frame links agree")
        found.append(<size_t>frame)
        previous, frame = frame, frame.next
    require(frames.newest == previous and frames.length == <size_t>len(found), "a list knows its end and length")
    return sorted(found)


cdef awaited_frames(Prefetcher* prefetcher):
    cdef size_t i, count = prefetcher.count
    for i in range(1, prefetcher.count + 1):
        require(prefetcher.waiting[i].waiting_at == i, "a waiting frame knows its place")
        require(i == 1 or prefetcher.waiting[i // 2].due <= prefetcher.waiting[i].due, "the heap is in order")
    for i in range(<size_t>AHEAD):
        if prefetcher.ahead[i] != NULL:
            require(prefetcher.ahead[i].ahead_at == i + 1, "a fetched frame knows its place")
            count += 1
    return count


cdef walk_blocks(Arena* arena, count, list free_blocks):
    cdef Block* block = arena.first
    cdef Block* previous = NULL
    cdef char* end = arena.base
    cdef size_t i
    users = Counter()
    while block != NULL:
        require(block.address == end and block.prev == previous and block.segment == arena, "blocks tile the arena")
        require(block.size > 0 and block.size % ALIGNMENT == 0, "blocks are aligned")
        end += block.size
        if block.free:
            require(previous == NULL or not previous.free, "free neighbours are merged")
            free_blocks.append((block.size, <size_t>block.address))
        else:
            if not block.flags & DOOMED:
                count["scratch" if block.flags & SCRATCH else "allocated"] += block.size
                count["blocks"] += not block.flags & SCRATCH
            count["pins"] += block.pins
            for i in range(frame_at(arena, block.address), frame_at(arena, end - 1) + 1):
                require(arena.reserved[i], "a live block's frames are reserved")
                users[i] += bool(block.flags & CLAIMED)
        previous, block = block, block.next
    require(end == arena.base + (arena.frame_count << arena.frame_shift), "blocks reach the arena's end")
    for i in range(arena.frame_count):
        require(arena.users[i] == users.get(i, 0), "a frame counts the blocks that hold data on it")


cdef walk_frames(Arena* arena, count, list idle, list leaving, list cached, list kept):
    cdef Frame* frame
    cdef size_t i
    for i in range(arena.frame_count):
        frame = &arena.frames[i]
        require(arena.reserved[i] or i << arena.frame_shift >= arena.reserved_prefix, "the prefix is reserved")
        count["reserved"] += <size_t>arena.reserved[i] << arena.frame_shift
        require(not arena.windowed[i] or i < arena.frames_in_file, "no window reaches past the file's end")
        require(frame.state == SPILLED or not (frame.waiting_at or frame.ahead_at), "only spilled frames are awaited")
        require(not frame.request.submitted or frame.state == SPILLED or frame.leaving, "a frame in use has no I/O")
        count["awaited"] += (frame.waiting_at > 0) + (frame.ahead_at > 0)
        if frame.kept:
            require(frame.state == SPILLED, "only spilled frames are left in the page cache")
            kept.append(<size_t>frame)
        require(frame.state == MAPPED or not frame.shared, "only mapped frames have shared windows")
        require(frame.on_disk or not frame.checksum, "only frames in the file have a checksum")
        if frame.state == EMPTY:
            require(not frame.pins and not frame.on_disk and not frame.moved, "an empty frame holds nothing")
            continue
        require(arena.reserved[i], "only reserved frames hold anything")
        require(arena.windowed[i] == (frame.state != PRIVATE), "a frame shows the file when its data is there")
        if frame.state == SPILLED or frame.state == MAPPED:
            require(frame.on_disk and arena.fd >= 0 and arena.users[i] > 0, "the file keeps live data only")
            require(frame.shared == (frame.checksum == 0), "data in the file has a checksum, unless it is shared")
        count["moved"] += frame.moved
        if frame.state == SPILLED:
            require(not frame.pins, "pinned frames are in RAM")
            count["spilled"] += 1
            continue
        count["resident"] += 1
        if frame.pins:
            require(arena.users[i] > 0, "pinned frames are in use")
            count["pinned"] += 1
        else:
            (leaving if frame.leaving else idle if arena.users[i] else cached).append(<size_t>frame)


def check(PoolHandle handle):
    """Raise AssertionError if the pool's books are wrong. Returns its free blocks as (size, address)."""
    cdef Pool* pool = <Pool*>handle.pool
    cdef Arena* arena = pool.arenas
    count, idle, leaving, cached, kept, free_blocks = Counter(), [], [], [], [], ([], [])
    while arena != NULL:
        require(<size_t>arena.base % pool.pager.frames.frame_bytes == 0, "arenas are aligned to frames")
        walk_blocks(arena, count, free_blocks[arena.heap - pool.heaps])
        walk_frames(arena, count, idle, leaving, cached, kept)
        arena = arena.next
    for i in range(2):
        require(sorted(free_blocks[i]) == listed_blocks(&pool.heaps[i]), "the bins hold exactly the free blocks")
    require(sorted(idle) == listed_frames(&pool.pager.idle), "the idle list is right")
    require(sorted(leaving) == listed_frames(&pool.pager.leaving), "the leaving list is right")
    require(count["awaited"] == awaited_frames(&pool.pager.prefetcher), "the prefetcher holds the awaited frames")
    require(sorted(cached) == listed_frames(&pool.pager.cached), "the cached list is right")
    require(sorted(kept) == listed_frames(&pool.pager.page_cache.kept), "the page cache's list is right")
    stats = handle.stats()
    for name in ("allocated", "blocks", "scratch", "reserved"):
        require(stats[name] == count[name], f"{name} is right")
    for name in ("resident", "spilled"):
        require(stats[name] == count[name] * pool.pager.frames.frame_bytes, f"{name} is right")
    require(pool.pager.frames.moved == count["moved"], "moved frames are counted")
    require(count["pins"] or not count["pinned"], "no frame is pinned without a block")
    require(stats["allocated"] <= stats["peak_allocated"] <= stats["size"], "the capacity holds")
    return free_blocks
