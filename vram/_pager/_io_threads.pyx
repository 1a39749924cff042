"""Background threads that do one kind of I/O on frames.

A job is only ever a head start. The pager takes it back before it touches the frame, and does the work itself
if the job has not succeeded, so every error is met and reported on the caller's thread.
"""

from vram._base cimport _os
from vram._base._os cimport pthread_cond_broadcast, pthread_cond_signal, pthread_cond_wait
from vram._base._os cimport pthread_mutex_lock as lock, pthread_mutex_unlock as unlock


cdef void init(Courier* courier, Task task, size_t nbytes, int threads) noexcept nogil:
    _os.pthread_mutex_init(&courier.lock, NULL)
    _os.pthread_cond_init(&courier.job_queued, NULL)
    _os.pthread_cond_init(&courier.job_done, NULL)
    courier.task, courier.nbytes, courier.wanted = task, nbytes, threads


cdef void dequeue(Courier* courier, Job* job) noexcept nogil:
    if job.prev != NULL:
        job.prev.next = job.next
    else:
        courier.first = job.next
    if job.next != NULL:
        job.next.prev = job.prev
    else:
        courier.last = job.prev


cdef void* serve(void* argument) noexcept nogil:
    cdef Courier* courier = <Courier*>argument
    cdef Job* job
    lock(&courier.lock)
    while not courier.stopping:
        job = courier.first
        if job == NULL:
            pthread_cond_wait(&courier.job_queued, &courier.lock)
            continue
        dequeue(courier, job)
        job.state = RUNNING
        unlock(&courier.lock)
        job.failure = courier.task(job, courier.nbytes)
        lock(&courier.lock)
        job.state = DONE
        pthread_cond_broadcast(&courier.job_done)
    unlock(&courier.lock)
    return NULL


cdef void submit(Courier* courier, Job* job, int fd, size_t offset, char* address) noexcept nogil:
    if courier.started < courier.wanted and _os.start_thread(&courier.threads[courier.started], serve, courier) == 0:
        courier.started += 1
    job.submitted = True
    lock(&courier.lock)
    job.fd, job.offset, job.address, job.state = fd, offset, address, QUEUED
    job.prev, job.next = courier.last, NULL
    if courier.last != NULL:
        courier.last.next = job
    else:
        courier.first = job
    courier.last = job
    unlock(&courier.lock)
    pthread_cond_signal(&courier.job_queued)


cdef bint take_back(Courier* courier, Job* job) noexcept nogil:
    """Cancel a job, or wait for it if it has begun. Returns whether it was done, and without a fault."""
    if not job.submitted:
        return False
    job.submitted = False
    lock(&courier.lock)
    if job.state == QUEUED:
        dequeue(courier, job)
    while job.state == RUNNING:
        pthread_cond_wait(&courier.job_done, &courier.lock)
    cdef bint succeeded = job.state == DONE and job.failure == 0
    job.state = NO_JOB
    unlock(&courier.lock)
    return succeeded


cdef void stop(Courier* courier) noexcept nogil:
    """End the threads and drop the jobs that have not begun. The next job starts them again."""
    lock(&courier.lock)
    courier.stopping = True
    while courier.first != NULL:
        courier.first.state = NO_JOB
        dequeue(courier, courier.first)
    pthread_cond_broadcast(&courier.job_queued)
    unlock(&courier.lock)
    while courier.started:
        courier.started -= 1
        _os.pthread_join(courier.threads[courier.started], NULL)
    courier.stopping = False
