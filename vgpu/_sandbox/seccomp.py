"""The seccomp filters that go with `read_only`. A process and all of its descendants keep one for life."""

import ctypes
import errno
import struct

from vgpu._sandbox import calls, linux
from vgpu._sandbox.calls import Use
from vgpu._sandbox.linux import ARCHITECTURE, NUMBERS, Unavailable

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06  # classic BPF
_NUMBER, _AUDIT_CODE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_FAIL, _TRACE, _ALLOW = 0x00050000, 0x7FF00000, 0x7FFF0000  # the first is combined with an errno
_X32_CALLS = 0x40000000
_CHATTR_REQUESTS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR
_PR_SET_SECCOMP, _FILTER_MODE = 22, 2

_Instruction = tuple[int, int, int, int]  # the operation, how many to skip if true and if false, and its constant


def _return(action: int) -> _Instruction:
    return _RETURN, 0, 0, action


def _by_argument(position: int, test: int, constants: tuple[int, ...], then: int, otherwise: int) -> list[_Instruction]:
    tests = [(test, len(constants) - i, 0, constant) for i, constant in enumerate(constants)]
    return [(_LOAD, 0, 0, _ARGUMENTS + 8 * position), *tests, _return(otherwise), _return(then)]


def _install(rules: dict[str, list[_Instruction]]) -> None:
    assert ARCHITECTURE
    absent = _return(_FAIL | errno.ENOSYS)
    rules = rules | {name: [absent] for name in calls.HIDDEN}
    rules["ioctl"] = _by_argument(1, _IF_EQUAL, _CHATTR_REQUESTS, _FAIL | errno.EPERM, _ALLOW)
    program = [(_LOAD, 0, 0, _AUDIT_CODE), (_IF_EQUAL, 1, 0, ARCHITECTURE.audit_code), absent]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), absent]
    for name in rules.keys() & NUMBERS.keys():
        program += [(_IF_EQUAL, 0, len(rules[name]), NUMBERS[name]), *rules[name]]
    program.append(_return(_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    try:
        linux.forbid_new_privileges()
        linux.call("prctl", _PR_SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)))
    except OSError as error:
        raise Unavailable(f"no seccomp ({error.strerror})") from None


def stop_for_tracer() -> None:
    """Each call with a path stops until the tracer has seen it. With no tracer, it fails."""
    rules = {name: [_return(_TRACE)] for name in [*calls.WITH_FILES, *calls.WITH_SOCKETS, "getcwd"]}
    for name in ("newfstatat", "statx"):  # this is how the C library asks about an open file, which is frequent
        flags = calls.WITH_FILES[name][0].flags
        assert flags is not None
        rules[name] = _by_argument(flags, _IF_ANY_BIT, (calls.AT_EMPTY_PATH,), _ALLOW, _TRACE)
    _install(rules)


def ignore_metadata_changes() -> None:
    """Landlock does not guard modes, owners and times. With no tracer to tell whose file it is, none may change."""
    names = [name for name, (first, *_) in calls.WITH_FILES.items() if first.use is Use.CHANGE and name != "truncate"]
    _install({name: [_return(_FAIL | 0)] for name in names})
