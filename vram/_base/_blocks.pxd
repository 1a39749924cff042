from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    BINS_PER_OCTAVE = 16
    BINS = 1024  # 64 octaves
    BITMAP_WORDS = 16


cdef struct Block:
    char* address
    size_t size
    void* segment  # the owner's record of the range that this block is cut from
    Block* prev  # neighbours in that range
    Block* next
    Block* child[2]  # while free: the bin's tree. Otherwise the owner's.
    Block* parent
    size_t requested  # this, `note`, `pins` and `flags` are the owner's, and zero in a new block
    void* note
    uint32_t pins
    uint16_t bin
    uint8_t flags
    uint8_t free


cdef struct Heap:
    uint64_t used_words  # bit i: used_bins[i] is not zero
    uint64_t used_bins[BITMAP_WORDS]
    Block* bins[BINS]
    Block* spare  # unused records, linked by `next`
    Block* slabs  # where the records came from; each slab's first record links to the next slab


# A zeroed Heap is an empty one. Nothing here locks. NULL means that there is no memory for a record.
cdef Block* new_record(Heap* heap) noexcept nogil
cdef bint stock_records(Heap* heap, int count) noexcept nogil
cdef void drop_record(Heap* heap, Block* block) noexcept nogil
cdef Block* add_segment(Heap* heap, void* segment, char* address, size_t size) noexcept nogil
cdef void remove_segment(Heap* heap, Block* block) noexcept nogil
cdef Block* best_fit(Heap* heap, size_t size) noexcept nogil
cdef Block* next_fit(Heap* heap, Block* block) noexcept nogil
cdef Block* take(Heap* heap, Block* block, size_t size) noexcept nogil
cdef Block* split(Heap* heap, Block* block, size_t size) noexcept nogil
cdef void join(Heap* heap, Block* block) noexcept nogil
cdef Block* give_back(Heap* heap, Block* block) noexcept nogil
cdef void clear(Heap* heap) noexcept nogil
