from vram._base._api cimport vram_range, vram_stats
from vram._pager._arena cimport Arena
from vram._base._blocks cimport Heap
from vram._base._os cimport pthread_mutex_t
from vram._pager._pager cimport Pager


cdef struct Pool:
    pthread_mutex_t lock  # guards all of the pool. Its holder may do I/O, but never waits for the GIL.
    size_t references  # retains and blocks
    size_t retains
    bint forked  # unusable: some of the data is in the parent process's spill file
    int has_spilled  # is also read without the lock
    unsigned frame_shift
    size_t largest_padded  # a block of up to this size is followed by a red zone: unused bytes, which an overrun meets
    vram_stats stats  # the pager keeps its own
    Pager pager
    Arena* arenas
    Arena* imports  # each stands for one imported block, and has no frames
    Pool* next
    Arena nowhere  # the segment of zero-byte blocks
    Heap heaps[2]  # small and large blocks, apart so that a small one does not keep a large one's frame alive


cdef Pool* create(size_t size, size_t ram, size_t spare, const char* spill_dir) noexcept nogil
cdef void destroy(Pool* pool) noexcept nogil
cdef void* find_block(const char* start, size_t nbytes) noexcept nogil
cdef size_t list_arenas(vram_range* ranges, size_t capacity) noexcept nogil
