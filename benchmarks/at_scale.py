"""Decodes with a model larger than this machine's memory, and with one a tenth the size.

Run it as `python -m benchmarks.at_scale`. It needs that much free disk, and some minutes.
"""

import os
import statistics
import time

from benchmarks.spilling import on_pool

WIDTH = 2048
LAYER_BYTES, EMBEDDING_BYTES = 12 * WIDTH**2 * 4, (50257 + 1024) * WIDTH * 4


def seconds_per_gigabyte(nbytes):
    """With a quarter of the model in RAM, and a cold page cache."""
    layers = round((nbytes - EMBEDDING_BYTES) / LAYER_BYTES)
    nbytes = layers * LAYER_BYTES + EMBEDDING_BYTES
    work, seconds = on_pool("decode", 0.25, True, layers, WIDTH, nbytes), []
    for _ in range(5):
        work.prepare()
        start = time.perf_counter()
        work.step()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[2:])
    print(f"{nbytes / 1e9:.1f} GB: {median:.2f} s a token, {median / nbytes * 1e9:.2f} s/GB; {work.remark()}")
    return median / nbytes * 1e9


if __name__ == "__main__":
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"physical memory {memory / 1e9:.1f} GB")
    small = seconds_per_gigabyte(0.11 * memory)
    print(f"time per byte: {seconds_per_gigabyte(1.1 * memory) / small:.2f} x the small model's")
