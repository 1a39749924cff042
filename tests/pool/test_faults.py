"""Disk faults that cannot be provoked for real, injected under the C library."""

import subprocess
from pathlib import Path

import pytest

from tests.helpers import python


@pytest.fixture(scope="module")
def faulty_io(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faulty_io.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("faulty_io.c"), "-o", library], check=True)
    return str(library)


@pytest.mark.parametrize(
    ("fault", "action", "message"),
    [
        (1, "filled(vram, 9)", "write its spill file.*No space left on device"),
        (2, "filled(vram, 9)", "write its spill file.*Input/output error"),
        (3, "intact(blocks)", "read its spill file.*Input/output error"),
        (3, "[block.view().release() for block in blocks]", "read its spill file.*Input/output error"),
        (4, "[block.view().release() for block in blocks]", None),
    ],
)
def test_nothing_is_lost_and_work_goes_on(faulty_io, fault, action, message):
    script = f"""
        import contextlib
        from tests.pool.test_pager import *
        from vram._checks._pool_invariants import check
        vram, set_fault = VirtualVRAM(ram="32MiB"), ctypes.CDLL({faulty_io!r}).set_fault
        blocks = filled(vram, 24)
        set_fault({fault})
        for _ in range(3):
            with pytest.raises(OSError, match={message!r}) if {message!r} else contextlib.nullcontext():
                {action}
            check(vram._handle)
        set_fault(0)
        assert intact(filled(vram, 9)) and intact(blocks)
    """
    python(script, env={"LD_PRELOAD": faulty_io})


def test_a_write_that_the_disk_loses_is_never_read_as_data(faulty_io):
    script = f"""
        from tests.pool.test_pager import *
        vram, set_fault = VirtualVRAM(ram="32MiB"), ctypes.CDLL({faulty_io!r}).set_fault
        set_fault(5)
        blocks = filled(vram, 24)
        vram.allocate(32 * MiB).view().release()
        set_fault(0)
        for readonly in (True, True, False):
            for block in blocks[1:]:  # the first holds zeros, as a hole in the file does
                with pytest.raises(OSError, match="lost"):
                    block.view(readonly=readonly)
        del blocks, block
        assert intact(filled(vram, 24))
    """
    python(script, env={"LD_PRELOAD": faulty_io})
