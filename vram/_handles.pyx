"""Python objects that own a pool, a block or a pin."""

import operator

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from vram cimport _c_api
from vram._pool cimport _pool, _registry
from vram._base._api cimport VRAM_READ, VRAM_SHARED, VRAM_VERIFY_LATER, VRAM_WRITE, vram_api, vram_error, vram_stats
from vram._base._errors cimport as_exception

cdef vram_api* api = _c_api.api()

API_ADDRESS = <size_t>api


cdef class PoolHandle:
    def __cinit__(self, size_t size, size_t ram, size_t spare, bytes spill_dir):
        self.pool = _registry.create(size, ram, spare, spill_dir)
        if self.pool == NULL:
            raise MemoryError("no host memory for a new pool")

    def __dealloc__(self):
        if self.pool != NULL:
            with nogil:
                api.release(self.pool)

    @property
    def address(self):
        return <size_t>self.pool

    def allocate(self, size_t nbytes):
        cdef Block block = Block.__new__(Block)
        cdef vram_error error
        with nogil:
            block.block = api.allocate(self.pool, nbytes, &error)
        if block.block == NULL:
            raise as_exception(&error)
        block.nbytes = nbytes
        return block

    def set_budget(self, size_t ram, size_t spare):
        with nogil:
            _pool.set_budget(<_registry.Pool*>self.pool, ram, spare)

    def pad_blocks(self, size_t largest):
        """From now on a block of up to that size is followed by 64 bytes that belong to no other."""
        (<_registry.Pool*>self.pool).largest_padded = largest

    def empty_cache(self):
        with nogil:
            api.empty_cache(self.pool)

    def reset_peaks(self):
        with nogil:
            api.reset_peaks(self.pool)

    def stats(self):
        cdef vram_stats stats
        with nogil:
            api.stats(self.pool, &stats)
        return stats


@cython.final
cdef class Block:
    """Bytes in a pool, from `VirtualVRAM.allocate`. Freed by `free()`, or when the last reference goes."""

    cdef void* block
    cdef size_t views
    cdef readonly size_t nbytes

    def __init__(self):
        raise TypeError("a Block comes from VirtualVRAM.allocate(nbytes)")

    def __dealloc__(self):
        self.release()

    def __repr__(self):
        return f"<vram.Block of {self.nbytes} bytes{'' if self.block != NULL else ', freed'}>"

    def __reduce__(self):
        raise TypeError("a Block cannot be pickled or copied: use bytes(block.view()) for its contents")

    cdef void release(self) noexcept:
        cdef void* block = self.block
        self.block = NULL  # while the GIL is held, so that only one thread frees it
        if block != NULL:
            with nogil:
                api.free(block)

    cdef void* live(self) except NULL:
        if self.block == NULL:
            raise ValueError("this block was already freed")
        return self.block

    @property
    def address(self):
        """Where the block is. It never moves."""
        return <size_t>api.address(self.live())

    def view(self, offset=0, nbytes=None, *, readonly=False):
        """A memoryview of the block or a part of it. Those bytes stay in RAM until the view is released."""
        return self.window(offset, nbytes, VRAM_SHARED | (VRAM_READ if readonly else VRAM_WRITE))

    def _read(self, offset, nbytes, reader):
        """Call `reader` with a read-only view that it must not keep. Unlike `view`, this copies nothing from disk."""
        cdef vram_error error
        cdef size_t start = offset, length = nbytes
        cdef int failure = 0
        with self.window(offset, nbytes, VRAM_READ | VRAM_VERIFY_LATER) as view:
            result = reader(view)
            with nogil:
                failure = api.verify(self.block, start, length, &error)
        if failure:
            raise as_exception(&error)
        return result

    cdef window(self, offset, nbytes, int mode):
        self.live()
        offset = operator.index(offset)
        nbytes = self.nbytes - offset if nbytes is None else operator.index(nbytes)
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"{nbytes} bytes at offset {offset} are not inside this block of {self.nbytes} bytes")
        cdef Window window = Window.__new__(Window)
        window.block, window.offset, window.nbytes, window.mode = self, offset, nbytes, mode
        return memoryview(window)

    def free(self):
        """Return the block to its pool."""
        self.live()
        if self.views:
            raise BufferError("this block still has a view: release it, and any array made from it, before free()")
        self.release()


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class Window:
    """Exports a range of a block, pinned once for each consumer."""

    cdef Block block
    cdef size_t offset, nbytes
    cdef int mode

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        cdef void* block = self.block.live()
        cdef vram_error error
        cdef bint failure
        cdef char* start = api.address(block) + self.offset if self.nbytes else <char*>""
        PyBuffer_FillInfo(buffer, self, start, self.nbytes, not self.mode & VRAM_WRITE, flags)
        self.block.views += 1
        with nogil:
            failure = api.pin(block, self.offset, self.nbytes, self.mode, &error) < 0
        if failure:
            self.block.views -= 1
            raise as_exception(&error)

    def __releasebuffer__(self, Py_buffer* buffer):
        cdef void* block = self.block.block
        with nogil:
            api.unpin(block, self.offset, self.nbytes, True)
        self.block.views -= 1
