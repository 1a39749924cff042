from libc.stdint cimport uint64_t

from vram._base._os cimport pthread_cond_t, pthread_mutex_t, pthread_t

cdef enum:
    MOST_THREADS = 3

cdef enum JobState:
    NO_JOB = 0
    QUEUED
    RUNNING
    DONE


cdef struct Job:
    Job* prev
    Job* next
    char* address
    size_t offset
    uint64_t checksum  # a write's: of what the file has, before the job and after it
    int fd
    int failure
    JobState state  # guarded by the courier's lock
    bint submitted  # guarded by the pool's: not yet taken back


ctypedef int (*Task)(Job* job, size_t nbytes) noexcept nogil


cdef struct Courier:
    pthread_mutex_t lock  # may be taken with the pool's lock held. The threads never take the pool's.
    pthread_cond_t job_queued, job_done
    Job* first
    Job* last
    Task task
    size_t nbytes
    bint stopping
    int wanted, started
    pthread_t threads[MOST_THREADS]


# The caller holds the pool's lock.
cdef void init(Courier* courier, Task task, size_t nbytes, int threads) noexcept nogil
cdef void submit(Courier* courier, Job* job, int fd, size_t offset, char* address) noexcept nogil
cdef bint take_back(Courier* courier, Job* job) noexcept nogil
cdef void stop(Courier* courier) noexcept nogil
