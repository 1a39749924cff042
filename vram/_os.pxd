from libc.stdint cimport uint64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    ctypedef struct pthread_t:
        pass
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int pthread_join(pthread_t, void**)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_destroy(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)
    size_t thread_id "(size_t)pthread_self"()

# A function that returns int gives 0 or an errno.
cdef int reserve(size_t nbytes, size_t alignment, char** address) noexcept nogil
cdef void unreserve(char* address, size_t nbytes) noexcept nogil
cdef void set_page_size(char* address, size_t nbytes, size_t frame_bytes) noexcept nogil
cdef int map_memory(char* address, size_t nbytes) noexcept nogil
cdef int map_file(char* address, size_t nbytes, int fd, size_t offset, bint shared) noexcept nogil
cdef bint move_pages(char* source, char* target, size_t nbytes) noexcept nogil
cdef int populate(char* address, size_t nbytes) noexcept nogil
cdef bint is_cold(char* address) noexcept nogil
cdef void depopulate(char* address, size_t nbytes, int fd, size_t offset) noexcept nogil

cdef int open_spill_file(const char* folder, int* fd) noexcept nogil
cdef void close_file(int fd) noexcept nogil
cdef int write_file(int fd, size_t offset, char* data, size_t nbytes) noexcept nogil
cdef int read_file(int fd, size_t offset, char* data, size_t nbytes) noexcept nogil
cdef int late_write_error(int fd) noexcept nogil
cdef int allocate_space(int fd, size_t offset, size_t nbytes) noexcept nogil
cdef void punch_hole(int fd, size_t offset, size_t nbytes) noexcept nogil

cdef int start_thread(pthread_t* thread, void* (*body)(void*) noexcept nogil, void* argument) noexcept nogil
cdef uint64_t nanoseconds() noexcept nogil
