"""Runs one contestant in a process of its own, a round at a time, so that rounds can be interleaved.

A workload is a function that sets up, and returns a `Work`.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.helpers import ROOT, process_memory


class Work(NamedTuple):
    step: Callable  # what is timed
    units: int = 1  # how many a step does
    prepare: Callable = str  # runs before each step
    remark: Callable = str  # runs after it, and returns text for the report


class Worker:
    def __init__(self, workload, *arguments, preload=None, cards=False, checkout=ROOT):
        self._process = subprocess.Popen(
            [
                sys.executable,
                *(["-m", "vgpu", "run"] if cards else []),
                "-m",
                __name__,
                workload,
                json.dumps(arguments),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=checkout,
            env={**os.environ, "LD_PRELOAD": preload or "", "PYTHONPATH": str(checkout)},
        )
        self.seconds = []
        self.peak_memory, self.remark = 0, ""

    def round(self):
        print(file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the worker exited with status {self._process.wait()}"
        seconds, self.peak_memory, self.remark = json.loads(answer)
        self.seconds.append(seconds)

    def close(self):
        self._process.communicate()


def serve(workload, arguments):
    answers, sys.stdout = sys.stdout, sys.stderr
    module, _, function = workload.partition(":")
    work = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*json.loads(arguments))
    for _ in sys.stdin:
        work.prepare()
        start = time.perf_counter()
        work.step()
        seconds = (time.perf_counter() - start) / work.units
        print(json.dumps([seconds, process_memory("VmHWM"), work.remark()]), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
