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


cdef bint add_slab(Heap* heap) noexcept nogil:
    cdef Block* slab = <Block*>malloc(SLAB_RECORDS * sizeof(Block))
    cdef int i
    if slab == NULL:
        return False
    slab.next = heap.slabs
    heap.slabs = slab
    for i in range(SLAB_RECORDS - 1, 0, -1):
        drop_record(heap, slab + i)
    return True


cdef Block* new_record(Heap* heap) noexcept nogil:
    if heap.spare == NULL and not add_slab(heap):
        return NULL
    cdef Block* block = heap.spare
    heap.spare = block.next
    block.address = NULL
    block.segment = block.note = NULL
    block.prev = block.next = NULL
    block.size = block.requested = 0
    block.pins = block.flags = block.free = 0
    return block


cdef bint stock_records(Heap* heap, int count) noexcept nogil:
    """Make sure that the next few records need no memory, so that a change of several steps cannot fail midway."""
    cdef Block* record = heap.spare
    while count and record != NULL:
        record = record.next
        count -= 1
    return count == 0 or add_slab(heap)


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


cdef inline bint may_replace(Block* block, size_t size) noexcept nogil:
    """Whether a free block is alone in its bin, which is also the bin for `size`."""
    return block.parent == NULL and block.child[0] == NULL and block.child[1] == NULL and block.bin == bin_of(size)


cdef inline void replace(Heap* heap, Block* block, Block* heir) noexcept nogil:
    """As unlisting one and listing the other. A short-lived block cut from a large one needs no more."""
    block.free, heir.free, heir.bin = False, True, block.bin
    heir.parent = heir.child[0] = heir.child[1] = NULL
    heap.bins[block.bin] = heir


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


cdef inline Block* lowest(Block* node) noexcept nogil:
    while node.child[0] != NULL:
        node = node.child[0]
    return node


cdef inline Block* first_above(Heap* heap, unsigned index) noexcept nogil:
    """The first block in any bin after this one."""
    cdef unsigned word = index >> 6
    cdef uint64_t above = heap.used_bins[word] & (~1ULL << (index & 63))
    if above == 0:
        above = heap.used_words & (~1ULL << word)
        if above == 0:
            return NULL
        word = trailing_zeros(above)
        above = heap.used_bins[word]
    return lowest(heap.bins[word * 64 + trailing_zeros(above)])


cdef Block* best_fit(Heap* heap, size_t size) noexcept nogil:
    """The smallest free block of at least `size`, the lowest among equals; NULL if there is none."""
    cdef unsigned index = bin_of(size)
    cdef Block* node = heap.bins[index]
    cdef Block* best = NULL
    while node != NULL:
        if node.size >= size:
            best = node
        node = node.child[node.size < size]
    return best if best != NULL else first_above(heap, index)


cdef Block* next_fit(Heap* heap, Block* block) noexcept nogil:
    """The free block after this one in order of size and address; NULL if there is none."""
    if block.child[1] != NULL:
        return lowest(block.child[1])
    while block.parent != NULL and block.parent.child[1] == block:
        block = block.parent
    return block.parent if block.parent != NULL else first_above(heap, block.bin)


cdef Block* split(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Cut a block after `size` bytes, and return the rest, which is not free. The bins are the caller's job."""
    cdef Block* rest = new_record(heap)
    if rest != NULL:
        rest.segment, rest.address, rest.size = block.segment, block.address + size, block.size - size
        rest.prev, rest.next = block, block.next
        if rest.next != NULL:
            rest.next.prev = rest
        block.next, block.size = rest, size
    return rest


cdef Block* take(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Take the first `size` bytes of a free block. The rest stays free."""
    if size < block.size and heap.spare == NULL and not add_slab(heap):
        return NULL
    block.pins = block.flags = 0
    block.note = NULL
    if size < block.size and may_replace(block, block.size - size):
        replace(heap, block, split(heap, block, size))
        return block
    unlist_free(heap, block)
    if size < block.size:
        list_free(heap, split(heap, block, size))
    return block


cdef void join(Heap* heap, Block* block) noexcept nogil:
    """Make one block of this and the next. Neither is free, unless the bins have been seen to."""
    cdef Block* absorbed = block.next
    block.size += absorbed.size
    block.next = absorbed.next
    if block.next != NULL:
        block.next.prev = block
    drop_record(heap, absorbed)


cdef Block* give_back(Heap* heap, Block* block) noexcept nogil:
    """Free a block and merge it with its free neighbours. Returns the merged block."""
    cdef bint follows_free = block.prev != NULL and block.prev.free
    if block.next != NULL and block.next.free:
        if not follows_free and may_replace(block.next, block.size + block.next.size):
            replace(heap, block.next, block)
            join(heap, block)
            return block
        unlist_free(heap, block.next)
        join(heap, block)
    if follows_free:
        block = block.prev
        unlist_free(heap, block)
        join(heap, block)
    list_free(heap, block)
    return block


cdef void clear(Heap* heap) noexcept nogil:
    """Release every record. No block may be in use."""
    cdef Block* slab
    while heap.slabs != NULL:
        slab = heap.slabs
        heap.slabs = slab.next
        free(slab)
    memset(heap, 0, sizeof(Heap))
