cdef class PoolHandle:
    cdef void* pool
