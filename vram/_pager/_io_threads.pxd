from libc.stdint cimport uint64_t

from vram._base._os cimport pthread_cond_t, pthread_mutex_t, pthread_t

cdef enum:
    MOST_THREADS = 3

cdef enum RequestState:
    IDLE = 0
    QUEUED
    RUNNING
    DONE


cdef struct IoRequest:
    IoRequest* prev
    IoRequest* next
    char* address
    size_t offset
    uint64_t checksum  # a write's: of what the file has, before the request and after it
    int fd
    int failure
    RequestState state  # guarded by the lock of its IoThreads
    bint submitted  # guarded by the pool's: not yet taken back


ctypedef int (*Task)(IoRequest* request, size_t nbytes) noexcept nogil


cdef struct IoThreads:
    pthread_mutex_t lock  # may be taken with the pool's lock held. The threads never take the pool's.
    pthread_cond_t queued, done
    IoRequest* first
    IoRequest* last
    Task task
    size_t nbytes
    bint stopping
    int wanted, started
    pthread_t threads[MOST_THREADS]


# The caller holds the pool's lock.
cdef void init(IoThreads* io, Task task, size_t nbytes, int threads) noexcept nogil
cdef void submit(IoThreads* io, IoRequest* request, int fd, size_t offset, char* address) noexcept nogil
cdef bint take_back(IoThreads* io, IoRequest* request) noexcept nogil
cdef void stop(IoThreads* io) noexcept nogil
