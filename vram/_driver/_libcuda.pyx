# distutils: language = c++
# distutils: sources = vram/_driver/entry_points.cpp vram/_driver/escape.cpp vram/_driver/hooks.cpp
# distutils: depends = vram/_driver/libcuda.h
# distutils: extra_compile_args = -std=c++17
# distutils: extra_link_args = -Wl,-soname,libcuda.so.1
# distutils: libraries = dl
"""Takes the CUDA driver's place. Once this module is imported, the linker gives it to whoever asks for libcuda.so.1.

What to do about a call is decided in vgpu/_cuda/driver.py.
"""

import os

from cpython.exc cimport PyErr_Fetch, PyErr_Restore, PyErr_SetNone
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "Python.h":
    ctypedef struct PyThreadState:
        PyObject* async_exc
    PyThreadState* PyGILState_GetThisThreadState() nogil
    int Py_IsInitialized() nogil
    int PyGILState_Check() nogil
    void PyEval_RestoreThread(PyThreadState*) nogil
    int PyThreadState_SetAsyncExc(unsigned long thread, PyObject* error)
    int Py_AddPendingCall(int (*)(void*) except -1, void*) nogil
    void* PyEval_GetFrame()


cdef extern from "_driver/libcuda.h" namespace "libcuda" nogil:
    cdef enum class Request:
        pass
    cdef enum class Escape:
        kNone, kReturnToPython
    cdef cppclass Frame:
        string library, symbol
    cdef cppclass Call:
        Call(const Call&)
        Request request
        string importer
        vector[Frame] frames
    cdef cppclass Settings:
        vector[string] probes, host_only, untouched
        void (*on_call)(const Call&) noexcept nogil
        void (*on_escape)(Escape) noexcept nogil
    Settings settings
    void _hook_new_libraries "libcuda::hook_new_libraries"()
    void allow_escape(const Call&, size_t caller, Escape)
    void _forbid_escape "libcuda::forbid_escape"()


cdef object judge, watch
cdef dict errors = {}  # by thread: what to raise if the library gives up
cdef Call* from_native_thread = NULL  # waits for the main thread


cdef object current_frame():
    cdef void* frame = PyEval_GetFrame()
    return <object>frame if frame else None


cdef object refusal_of(const Call& call):
    cdef size_t i
    frames = []
    for i in range(call.frames.size()):
        frames.append((os.fsdecode(call.frames[i].library), os.fsdecode(call.frames[i].symbol)))
    return judge(<int>call.request, os.fsdecode(call.importer), frames, current_frame())


cdef void raise_on_return(error) noexcept:
    """The interpreter raises it as the native call returns, whatever kind of call that is."""
    watch(current_frame())
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), <PyObject*>error)


cdef void refuse(const Call& call) noexcept:
    try:
        refusal = refusal_of(call)
    except BaseException as error:  # such as KeyboardInterrupt, which cannot pass through the library
        raise_on_return(type(error))
        return
    if refusal is None:
        return
    if refusal.escape:
        errors[PyThread_get_thread_ident()] = refusal.error
        allow_escape(call, refusal.caller, <Escape><int>refusal.escape)
    if not refusal.is_harmless:
        raise_on_return(refusal.error)


cdef int refuse_on_main_thread(void* argument) except -1 with gil:
    global from_native_thread
    cdef Call* call = <Call*>argument
    try:
        refusal = refusal_of(call[0])
    finally:
        from_native_thread = NULL
        del call
    if refusal is not None and not refusal.is_harmless:
        raise refusal.error
    return 0


cdef void on_call(const Call& call) noexcept nogil:
    global from_native_thread
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    cdef Call* copy
    if not Py_IsInitialized():
        return
    cdef PyThreadState* thread = PyGILState_GetThisThreadState()
    if not thread:  # one of the library's own, for which Python's may be waiting with the GIL held
        if not from_native_thread:
            from_native_thread = copy = new Call(call)
            Py_AddPendingCall(refuse_on_main_thread, copy)
    elif not thread.async_exc:  # else this native call has been refused already
        with gil:
            PyErr_Fetch(&kind, &value, &traceback)
            refuse(call)
            PyErr_Restore(kind, value, traceback)


cdef void on_escape(Escape how) noexcept nogil:
    cdef PyThreadState* thread = PyGILState_GetThisThreadState()
    if how == Escape.kReturnToPython and not PyGILState_Check():
        PyEval_RestoreThread(thread)  # the abandoned function had released the GIL
    with gil:
        error = errors.pop(PyThread_get_thread_ident())
        if not thread.async_exc:
            raise_on_return(error)
        if how == Escape.kReturnToPython:
            PyErr_SetNone(error)


def install(judge_call, watch_frame, probes, host_only, untouched):
    global judge, watch
    judge, watch = judge_call, watch_frame
    settings.probes = [name.encode() for name in probes]
    settings.host_only = [name.encode() for name in host_only]
    settings.untouched = [os.fsencode(path) for path in untouched]
    settings.on_call, settings.on_escape = on_call, on_escape
    _hook_new_libraries()


def hook_new_libraries():
    _hook_new_libraries()


def forbid_escape():
    _forbid_escape()
