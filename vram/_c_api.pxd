from vram._base._api cimport vram_api

cdef vram_api* api() noexcept nogil
