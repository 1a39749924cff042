import random

from vram._base import _checksum


def test_any_changed_bit_and_any_moved_sector_change_it():
    data = random.Random(0).randbytes(1024)
    number = int.from_bytes(data, "little")
    others = [(number ^ 1 << bit).to_bytes(1024, "little") for bit in range(8 * 1024)]
    others += [data[512:] + data[:512], data[:512] + bytes(512), bytes(1024), bytes(512)]
    assert len({_checksum.of(each) for each in [data, *others]} - {0}) == len(others) + 1
