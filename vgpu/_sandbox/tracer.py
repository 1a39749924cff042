"""Follows a process tree with ptrace, and lets a function alter each system call that seccomp stops."""

import contextlib
import ctypes
import errno
import mmap
import os
import signal
from collections.abc import Callable

from vgpu._sandbox import linux
from vgpu._sandbox.linux import ARCHITECTURE, NUMBERS

_CONTINUE, _UNTIL_EXIT, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _LISTEN = 7, 24, 0x4204, 0x4205, 0x4206, 0x4208
# Mark the stops at a call's exit; follow fork, vfork, clone and exec; stop for seccomp; kill all if the tracer dies.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_EVENT_EXEC, _EVENT_SECCOMP, _EVENT_STOP, _CALL_EXIT = 4, 7, 128, signal.SIGTRAP | 0x80
_GENERAL_REGISTERS, _AARCH64_RUNNING_CALL = 1, 0x404
_ALL_THREADS = 0x40000000
_PATH_MAX, _WORD = 4096, (1 << 64) - 1

_NAMES = {number: name for name, number in NUMBERS.items()}
_Registers = ctypes.c_uint64 * 34

# This is called several times for each of the script's calls, so it does without `linux.call`'s conversions.
_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class Thread:
    """A thread of the script, stopped at the entry of the call `name`."""

    def __init__(self, number: int) -> None:
        assert ARCHITECTURE
        self.number, self.name = number, ""
        self._layout, self._registers = ARCHITECTURE, _Registers()
        self._vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._registers), ctypes.sizeof(self._registers))
        self._memory: int | None = None
        self._buffer = 0  # an address in the thread's memory, for the arguments that we replace
        self._entered: list[int] = []  # the registers as the thread set them, if the running call was altered
        self._is_mapping = False

    def argument(self, position: int) -> int:
        value: int = self._registers[self._layout.argument_registers[position]]
        return value

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._open_memory(), size, address)

    def read_path(self, address: int) -> str:
        for size in (256, _PATH_MAX):
            path, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return os.fsdecode(path)
        raise OSError(errno.ENAMETOOLONG, "")

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._open_memory(), data, address)

    def proceed(self, replaced: dict[int, int | bytes]) -> None:
        """Make the call, with other values for the arguments at these positions. Bytes are passed by their address."""
        if not replaced:
            return self.resume()
        self._entered = self._registers[:]
        self._is_mapping = not self._buffer
        if self._is_mapping:  # first the thread maps a buffer, and then it makes its own call again
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            replaced = dict(enumerate((0, 2 * _PATH_MAX, mmap.PROT_READ | mmap.PROT_WRITE, flags, _WORD, 0)))
            self._set_call(NUMBERS["mmap"])
        address = self._buffer
        for position, value in replaced.items():
            if isinstance(value, bytes):
                if len(value) >= _PATH_MAX:
                    raise OSError(errno.ENAMETOOLONG, "")
                self.write(address, value + b"\0")
                value, address = address, address + _PATH_MAX
            self._registers[self._layout.argument_registers[position]] = value
        self._transfer(_SET_REGISTERS)
        self.resume(_UNTIL_EXIT)

    def answer(self, result: int) -> None:
        """Return this in place of making the call. An errno is negative."""
        if self._entered:
            self._registers[:], self._entered = [*self._entered], []
        self._set_call(_WORD)
        self._registers[self._layout.result_register] = result & _WORD
        self._transfer(_SET_REGISTERS)
        self.resume()

    def resume(self, how: int = _CONTINUE, with_signal: int = 0) -> None:
        _ptrace(how, self.number, 0, with_signal)  # it fails only if the thread was killed, which waitpid then tells

    def at_entry(self) -> None:
        self._transfer(_GET_REGISTERS)
        self.name, self._entered = _NAMES.get(self._registers[self._layout.running_register], ""), []

    def at_exit(self) -> None:
        """A program may count on its arguments still being in their registers."""
        self._transfer(_GET_REGISTERS)
        layout, result = self._layout, self._registers[self._layout.result_register]
        self._registers[:], self._entered = [*self._entered], []
        if self._is_mapping and result < _WORD - _PATH_MAX:
            self._buffer = result
            self._registers[layout.counter_register] -= layout.call_bytes
            self._registers[layout.number_register] = self._registers[layout.running_register]
        else:
            self._registers[layout.result_register] = result
        self._transfer(_SET_REGISTERS)
        self.resume()

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)

    def _open_memory(self) -> int:
        if self._memory is None:
            self._memory = os.open(f"/proc/{self.number}/mem", os.O_RDWR)
        return self._memory

    def _set_call(self, number: int) -> None:
        if self._layout.running_register != self._layout.number_register:
            self._registers[self._layout.running_register] = number
            return
        value = ctypes.c_int(number)  # AArch64 keeps it outside the general registers
        _ptrace(_SET_REGISTERS, self.number, _AARCH64_RUNNING_CALL, (ctypes.c_size_t * 2)(ctypes.addressof(value), 4))

    def _transfer(self, request: int) -> None:
        if _ptrace(request, self.number, _GENERAL_REGISTERS, self._vector):
            raise ProcessLookupError


def attach(process: int) -> None:
    linux.call("ptrace", _SEIZE, process, 0, _OPTIONS)


def follow(process: int, on_call: Callable[[Thread], None]) -> int:
    """Until that process ends, and returns its wait status. `on_call` must let the call proceed, or answer it."""
    threads: dict[int, Thread] = {}
    while True:
        number, status = os.waitpid(-1, _ALL_THREADS)
        event, stop_signal = status >> 16, os.WSTOPSIG(status)
        if (event == _EVENT_EXEC or not os.WIFSTOPPED(status)) and number in threads:
            threads.pop(number).close()  # its memory is gone
        if not os.WIFSTOPPED(status):
            if number == process:
                return status
            continue
        thread = threads.get(number) or threads.setdefault(number, Thread(number))
        with contextlib.suppress(ProcessLookupError):
            if event == _EVENT_SECCOMP:
                thread.at_entry()
                on_call(thread)
            elif stop_signal == _CALL_EXIT:
                thread.at_exit()
            elif event == _EVENT_STOP and stop_signal != signal.SIGTRAP:
                thread.resume(_LISTEN)  # as by Ctrl-Z: it stays stopped until SIGCONT
            else:
                thread.resume(with_signal=0 if event else stop_signal)
