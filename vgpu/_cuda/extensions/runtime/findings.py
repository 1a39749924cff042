"""Words what the checks have found in a launch, and warns of it or raises it."""

import ctypes
import functools
import linecache
import os
import re
import subprocess
import warnings
from typing import Any

from vgpu._cuda import errors
from vgpu._cuda.extensions import toolkit
from vgpu._cuda.extensions.runtime import native
from vgpu._cuda.graphs.inputs import Place
from vgpu._warnings import RaceWarning
from vgpu.bridge._build import find_torch

_shown: dict[Any, Any] = {}  # Python's record of the warnings that it has shown


@functools.cache
def _place(return_address: int) -> Place:
    """The innermost line that is the program's own, since a helper of torch's or ours may have been inlined there."""
    library = native.runtime().vgpu_find_library(return_address - 1, ctypes.byref(address := ctypes.c_size_t()))
    if not library:
        return Place("<unknown>", 0)
    command = ["addr2line", "--inlines", "--exe", os.fsdecode(library), hex(address.value)]
    lines = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    places = [Place(file, int(line)) for file, line in re.findall(r"^(.+):(\d+)\b", lines, re.MULTILINE)]
    others = (*toolkit.include_folders(), str(find_torch().folder), "/usr/include/")
    own = (place for place in places if not place.filename.startswith(others))
    place = next(own, places[0] if places else Place(os.fsdecode(library), 0))
    linecache.checkcache(place.filename)
    return place


def _index(number: int, size: Any) -> tuple[int, int, int]:
    return number % size[0], number // size[0] % size[1], number // size[0] // size[1]


def _describe(job: native.Job, finding: native.Finding) -> str:
    lines = [
        f"{finding.text.decode(errors='replace')}.",
        f"  in kernel {job.kernel[0].name.decode()}, block {_index(finding.block, job.grid)}, "
        f"thread {_index(finding.thread, job.block)}",
    ]
    lines += [f"  at {_place(finding.place)}"] if finding.place else []
    lines += [f"  the other is thread {_index(finding.other_thread, job.block)}"] * (finding.other_thread >= 0)
    lines += [f"  at {_place(finding.other_place)}"] if finding.other_place else []
    return "\n".join(lines)


def has_fault(job: native.Job) -> bool:
    return bool(job.finding_count and job.findings[job.finding_count - 1].kind >= native.FAULT)


def report(job: native.Job) -> None:
    """A fault comes before the warnings, which a filter could turn into errors that hide it."""
    findings = job.findings[: job.finding_count]
    if has_fault(job):
        *others, fault = findings
        text = "\nBefore that: ".join(_describe(job, each) for each in (fault, *others))
        raise errors.cuda_error(fault.kind, text) if fault.kind else RuntimeError(text)
    for finding in findings:
        category = RaceWarning if finding.kind == native.RACE else RuntimeWarning
        warnings.warn_explicit(_describe(job, finding), category, *_place(finding.place), registry=_shown)
