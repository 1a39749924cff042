from libc.stdint cimport uint8_t, uint32_t

from vram._blocks cimport Block, Heap
from vram._reuse cimport History


cdef enum State:
    EMPTY = 0  # takes no memory and holds nothing
    PRIVATE  # in anonymous memory, which is the only good copy
    MAPPED  # in the spill file, and mapped into RAM from there
    SPILLED  # in the spill file only


cdef struct Frame:
    Frame* prev  # in the pager's idle or cached list
    Frame* next
    Arena* arena  # `arena` and `address` are set by the first pin
    char* address
    size_t pinner  # the thread that holds all the pins, if all of them only read; else 0
    uint32_t pins
    State state
    bint windowed  # the address shows the spill file
    bint on_disk  # has space in the spill file
    bint moved  # got its memory from another frame, so is a mapping of its own
    History history


cdef struct Arena:
    Arena* next
    void* pool
    Heap* heap
    Block* first
    char* base
    size_t frame_count
    unsigned frame_shift
    int fd  # the spill file, in which a frame has its offset in the arena; -1 until it is needed
    size_t reserved_prefix  # every frame below this offset is reserved
    # One entry for each frame. They are separate so that a vast, unused block touches little memory.
    uint8_t* reserved  # part of a block since the last empty_cache
    uint32_t* users  # live blocks on the frame that have been pinned at some time, so may hold data
    Frame* frames


cdef inline size_t frame_at(Arena* arena, char* address) noexcept nogil:
    return <size_t>(address - arena.base) >> arena.frame_shift


cdef int create(size_t frame_count, unsigned frame_shift, Arena** result) noexcept nogil
cdef void destroy(Arena* arena) noexcept nogil
cdef Block* live_block(Arena* arena, const char* address, size_t nbytes) noexcept nogil
cdef size_t reserve_frames(Arena* arena, char* address, size_t nbytes) noexcept nogil
cdef size_t unreserve_free_frames(Arena* arena) noexcept nogil
