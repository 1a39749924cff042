"""Best fit, splitting and merging over address ranges. Bookkeeping only: no byte of a range is touched.

Free blocks are binned by size, with a bitmap of the bins in use. Each bin is a treap ordered by size and
then address, so the fit is exactly the best one, and usually found in a tree of one node. A segment's
first record stays its first for as long as the segment exists.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset


cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(uint64_t)
    int trailing_zeros "__builtin_ctzll"(uint64_t)

cdef enum:
    SLAB_RECORDS = 256


cdef Block* new_record(Heap* heap) noexcept nogil:
    cdef Block* block = heap.spare
    cdef int i
    if block == NULL:
        block = <Block*>malloc(SLAB_RECORDS * sizeof(Block))
        if block == NULL:
            return NULL
        block.next = heap.slabs
        heap.slabs = block
        for i in range(SLAB_RECORDS - 1, 0, -1):
            drop_record(heap, block + i)
        block = heap.spare
    heap.spare = block.next
    memset(block, 0, sizeof(Block))
    return block


cdef void drop_record(Heap* heap, Block* block) noexcept nogil:
    block.next = heap.spare
    heap.spare = block


cdef inline unsigned bin_of(size_t size) noexcept nogil:
    cdef unsigned octave = 63 - leading_zeros(size | BINS_PER_OCTAVE)
    return (octave - 4) * BINS_PER_OCTAVE + (size >> (octave - 4))


cdef inline uint64_t priority(Block* block) noexcept nogil:
    cdef uint64_t mixed = <uint64_t>block * 0x9E3779B97F4A7C15ULL
    return (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15ULL


cdef inline Block** link_to(Heap* heap, Block* block) noexcept nogil:
    if block.parent == NULL:
        return &heap.bins[block.bin]
    return &block.parent.child[block.parent.child[1] == block]


cdef void rotate_up(Heap* heap, Block* block) noexcept nogil:
    cdef Block* parent = block.parent
    cdef int side = parent.child[1] == block
    cdef Block* inner = block.child[1 - side]
    link_to(heap, parent)[0] = block
    block.parent = parent.parent
    block.child[1 - side] = parent
    parent.parent = block
    parent.child[side] = inner
    if inner != NULL:
        inner.parent = parent


cdef inline void list_free(Heap* heap, Block* block) noexcept nogil:
    cdef unsigned index = bin_of(block.size)
    cdef Block** link = &heap.bins[index]
    cdef Block* parent = NULL
    while link[0] != NULL:
        parent = link[0]
        link = &parent.child[block.size > parent.size or (block.size == parent.size and block.address > parent.address)]
    link[0] = block
    block.free = True
    block.bin = index
    block.parent = parent
    block.child[0] = block.child[1] = NULL
    heap.used_bins[index >> 6] |= 1ULL << (index & 63)
    heap.used_words |= 1ULL << (index >> 6)
    while block.parent != NULL and priority(block) > priority(block.parent):
        rotate_up(heap, block)


cdef inline void unlist_free(Heap* heap, Block* block) noexcept nogil:
    while block.child[0] != NULL and block.child[1] != NULL:
        rotate_up(heap, block.child[priority(block.child[1]) > priority(block.child[0])])
    cdef Block* heir = block.child[block.child[0] == NULL]
    link_to(heap, block)[0] = heir
    block.free = False
    if heir != NULL:
        heir.parent = block.parent
    elif block.parent == NULL:
        heap.used_bins[block.bin >> 6] &= ~(1ULL << (block.bin & 63))
        if heap.used_bins[block.bin >> 6] == 0:
            heap.used_words &= ~(1ULL << (block.bin >> 6))


cdef Block* add_segment(Heap* heap, void* segment, char* address, size_t size) noexcept nogil:
    cdef Block* block = new_record(heap)
    if block != NULL:
        block.segment, block.address, block.size = segment, address, size
        list_free(heap, block)
    return block


cdef void remove_segment(Heap* heap, Block* block) noexcept nogil:
    """Forget a segment that is one free block."""
    unlist_free(heap, block)
    drop_record(heap, block)


cdef Block* best_fit(Heap* heap, size_t size) noexcept nogil:
    """The smallest free block of at least `size`, the lowest among equals; NULL if there is none."""
    cdef unsigned index = bin_of(size), word = index >> 6
    cdef Block* node = heap.bins[index]
    cdef Block* best = NULL
    cdef uint64_t above
    while node != NULL:
        if node.size >= size:
            best = node
        node = node.child[node.size < size]
    if best != NULL:
        return best
    above = heap.used_bins[word] & (~1ULL << (index & 63))
    if above == 0:
        above = heap.used_words & (~1ULL << word)
        if above == 0:
            return NULL
        word = trailing_zeros(above)
        above = heap.used_bins[word]
    best = heap.bins[word * 64 + trailing_zeros(above)]
    while best.child[0] != NULL:
        best = best.child[0]
    return best


cdef Block* take(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Take the first `size` bytes of a free block. The rest stays free."""
    cdef Block* rest = NULL
    if size < block.size:
        rest = new_record(heap)
        if rest == NULL:
            return NULL
    unlist_free(heap, block)
    block.pins = block.flags = 0
    if rest != NULL:
        rest.segment, rest.address, rest.size = block.segment, block.address + size, block.size - size
        rest.prev, rest.next = block, block.next
        if rest.next != NULL:
            rest.next.prev = rest
        block.next, block.size = rest, size
        list_free(heap, rest)
    return block


cdef inline void absorb_next(Heap* heap, Block* block) noexcept nogil:
    cdef Block* absorbed = block.next
    block.size += absorbed.size
    block.next = absorbed.next
    if block.next != NULL:
        block.next.prev = block
    drop_record(heap, absorbed)


cdef void give_back(Heap* heap, Block* block) noexcept nogil:
    """Free a block and merge it with its free neighbours."""
    if block.next != NULL and block.next.free:
        unlist_free(heap, block.next)
        absorb_next(heap, block)
    if block.prev != NULL and block.prev.free:
        block = block.prev
        unlist_free(heap, block)
        absorb_next(heap, block)
    list_free(heap, block)


cdef void clear(Heap* heap) noexcept nogil:
    """Release every record. No block may be in use."""
    cdef Block* slab
    while heap.slabs != NULL:
        slab = heap.slabs
        heap.slabs = slab.next
        free(slab)
    memset(heap, 0, sizeof(Heap))
