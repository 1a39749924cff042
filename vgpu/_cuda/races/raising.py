"""Raises a warning that a filter has made an error.

A race is found deep inside a call: in a deleter, in the profiler's hook, or halfway through a collective. No exception
could leave those, so it is raised in the caller's frame, as soon as torch has returned there with its work done.
"""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType

from vgpu._cuda.races import places

_raised_on_threads: list[BaseException] = []
_MOST_KEPT = 16  # each holds its frames, and so their tensors


def _raise(
    errors: list[BaseException], is_due: Callable[[], bool], frame: FrameType, traced_opcodes: bool, *_: object
) -> None:
    __tracebackhide__ = True  # from pytest's report
    frame.f_trace_opcodes = traced_opcodes
    if not is_due():
        frame.f_trace = None
        return
    raise errors.pop()  # so that this frame, which the traceback holds, does not hold the error


def raise_in_caller(error: BaseException, is_due: Callable[[], bool] = lambda: True) -> None:
    """`is_due` is asked once the call has returned, and can withdraw the error."""
    frame = sys._getframe()
    while frame.f_back is not None and places.is_under_program(frame):
        frame = frame.f_back
    if getattr(frame.f_trace, "func", None) is _raise:
        return  # an earlier race of the same call
    if threading.current_thread() is not threading.main_thread():
        _raised_on_threads[:] = [*_raised_on_threads[-_MOST_KEPT:], error]
    trace = partial(_raise, [error.with_traceback(None)], is_due, frame, frame.f_trace_opcodes)
    # Python stops tracing when a trace function raises. A debugger or coverage tool gets its own back.
    weakref.finalize(trace, sys.settrace, sys.gettrace()).atexit = False
    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(lambda *_: None)


def _has_ended_its_thread(error: BaseException) -> bool:
    outermost = error.__traceback__
    return outermost is not None and outermost.tb_frame.f_code is vars(threading.Thread)["_bootstrap_inner"].__code__


def take_uncaught() -> list[BaseException]:
    """Those that ended a thread. Python only prints these, and the program or test would still pass."""
    uncaught = [error for error in _raised_on_threads if _has_ended_its_thread(error)]
    _raised_on_threads.clear()
    return uncaught


def _fail_if_uncaught() -> None:
    if take_uncaught():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def install() -> None:
    atexit.register(_fail_if_uncaught)
