"""Decodes with a model larger than this machine's memory, and with one a tenth the size.

Run it as `python -m benchmarks.at_scale`. It needs that much free disk, and some minutes.
"""

import os
import statistics
import time

from benchmarks.spilling import on_pool
from tests.helpers import bytes_from_disk

WIDTH = 2048
LAYER_BYTES, EMBEDDING_BYTES = 12 * WIDTH**2 * 4, (50257 + 1024) * WIDTH * 4


def median_token(work, cold):
    """Its seconds, and the bytes that the system read for it."""
    rounds = []
    for _ in range(5):
        if cold:
            work.prepare()
        start, read = time.perf_counter(), bytes_from_disk()
        work.step()
        rounds.append((time.perf_counter() - start, bytes_from_disk() - read))
    return statistics.median(rounds[2:])


def measure(nbytes):
    """With a quarter of the model in RAM."""
    layers = round((nbytes - EMBEDDING_BYTES) / LAYER_BYTES)
    nbytes = layers * LAYER_BYTES + EMBEDDING_BYTES
    work = on_pool("decode", 0.25, True, layers, WIDTH, nbytes)
    for cold in (False, True):
        seconds, read = median_token(work, cold)
        print(
            f"{nbytes / 1e9:.1f} GB, page cache {'dropped' if cold else 'left alone'}: {seconds:.2f} s a token, "
            f"{seconds / nbytes * 1e9:.2f} s/GB, {read / 1e9:.1f} GB from the disk"
        )
    print(f"    {work.remark()}")


if __name__ == "__main__":
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"physical memory {memory / 1e9:.1f} GB")
    measure(0.11 * memory)
    measure(1.1 * memory)
