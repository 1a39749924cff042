cdef void spilling_began(const char* folder, size_t allocated, size_t size, size_t ram) noexcept nogil
