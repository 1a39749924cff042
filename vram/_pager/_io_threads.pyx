"""Background threads that do one kind of I/O on frames.

A request is only ever a head start. The pager takes it back before it touches the frame, and does the work itself
if the request has not succeeded, so every error is met and reported on the caller's thread.
"""

from vram._base cimport _os
from vram._base._os cimport pthread_cond_broadcast, pthread_cond_signal, pthread_cond_wait
from vram._base._os cimport pthread_mutex_lock as lock, pthread_mutex_unlock as unlock


cdef void init(IoThreads* io, Task task, size_t nbytes, int threads) noexcept nogil:
    _os.pthread_mutex_init(&io.lock, NULL)
    _os.pthread_cond_init(&io.queued, NULL)
    _os.pthread_cond_init(&io.done, NULL)
    io.task, io.nbytes, io.wanted = task, nbytes, threads


cdef void dequeue(IoThreads* io, IoRequest* request) noexcept nogil:
    if request.prev != NULL:
        request.prev.next = request.next
    else:
        io.first = request.next
    if request.next != NULL:
        request.next.prev = request.prev
    else:
        io.last = request.prev


cdef void* serve(void* argument) noexcept nogil:
    cdef IoThreads* io = <IoThreads*>argument
    cdef IoRequest* request
    lock(&io.lock)
    while not io.stopping:
        request = io.first
        if request == NULL:
            pthread_cond_wait(&io.queued, &io.lock)
            continue
        dequeue(io, request)
        request.state = RUNNING
        unlock(&io.lock)
        request.failure = io.task(request, io.nbytes)
        lock(&io.lock)
        request.state = DONE
        pthread_cond_broadcast(&io.done)
    unlock(&io.lock)
    return NULL


cdef void submit(IoThreads* io, IoRequest* request, int fd, size_t offset, char* address) noexcept nogil:
    if io.started < io.wanted and _os.start_thread(&io.threads[io.started], serve, io) == 0:
        io.started += 1
    request.submitted = True
    lock(&io.lock)
    request.fd, request.offset, request.address, request.state = fd, offset, address, QUEUED
    request.prev, request.next = io.last, NULL
    if io.last != NULL:
        io.last.next = request
    else:
        io.first = request
    io.last = request
    unlock(&io.lock)
    pthread_cond_signal(&io.queued)


cdef bint take_back(IoThreads* io, IoRequest* request) noexcept nogil:
    """Cancel a request, or wait for it if it has begun. Returns whether it was done, and without a fault."""
    if not request.submitted:
        return False
    request.submitted = False
    lock(&io.lock)
    if request.state == QUEUED:
        dequeue(io, request)
    while request.state == RUNNING:
        pthread_cond_wait(&io.done, &io.lock)
    cdef bint succeeded = request.state == DONE and request.failure == 0
    request.state = IDLE
    unlock(&io.lock)
    return succeeded


cdef void stop(IoThreads* io) noexcept nogil:
    """End the threads and drop the requests that have not begun. The next request starts them again."""
    lock(&io.lock)
    io.stopping = True
    while io.first != NULL:
        io.first.state = IDLE
        dequeue(io, io.first)
    pthread_cond_broadcast(&io.queued)
    unlock(&io.lock)
    while io.started:
        io.started -= 1
        _os.pthread_join(io.threads[io.started], NULL)
    io.stopping = False
