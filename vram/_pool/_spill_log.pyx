"""Logs that a pool has begun to spill. The pool cannot wait for the GIL, so Python's main thread does it."""

import logging
import os

from libc.stdlib cimport free, malloc
from libc.string cimport strcpy, strlen

from vram._base._errors cimport in_units


ctypedef int (*PendingCall)(void*) except -1

cdef extern from "Python.h" nogil:
    int Py_AddPendingCall(PendingCall, void*)
    bint Py_IsInitialized()


cdef struct Notice:
    size_t allocated, size, ram
    # the folder's name follows


cdef str text(size_t nbytes):
    return in_units(nbytes).text.decode()


cdef int log(void* argument) except -1:
    cdef Notice notice = (<Notice*>argument)[0]
    folder = os.fsdecode(<char*>argument + sizeof(Notice))
    free(argument)
    logging.getLogger("vram").warning(
        "vram: spilling to %s, because %s of RAM no longer holds the data (%s allocated, of at most %s). "
        "--ram and --spill-dir, or VirtualVRAM(ram=..., spill_dir=...), set the budget and the folder.",
        folder, text(notice.ram), text(notice.allocated), text(notice.size),
    )
    return 0


cdef void spilling_began(const char* folder, size_t allocated, size_t size, size_t ram) noexcept nogil:
    cdef Notice* notice = <Notice*>malloc(sizeof(Notice) + strlen(folder) + 1)
    if notice == NULL:
        return
    notice.allocated, notice.size, notice.ram = allocated, size, ram
    strcpy(<char*>(notice + 1), folder)
    if not Py_IsInitialized() or Py_AddPendingCall(log, notice):
        free(notice)
