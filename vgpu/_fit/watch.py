"""Follows the script's steps, ends it once the peak has settled, and leaves the report."""

import atexit
import functools
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections import Counter
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from vgpu._backend import autograd
from vgpu._cuda import cards, compiler
from vgpu._fit import files, labels, ranks, savers, shapes
from vgpu._fit.job import Job, current
from vgpu.bridge._library import library

_STEADY_STEPS = 3
_MOST_STEPS = 20
_MOST_EVENTS = 2_000_000


class _Watch:
    def __init__(self, job: Job) -> None:
        self.job, self.files = job, files.install()
        self.process = os.getpid()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.steps: Counter[int] = Counter()  # by optimizer
        self.peaks: list[tuple[int, int]] = []  # after each step
        self.has_reported = False

    def _peak(self) -> tuple[int, int]:
        """The script may reset the ledgers' own peaks."""
        stats = [ledger.stats() for ledger in cards.ledgers]
        now = (sum(each[name]["all"]["peak"] for each in stats) for name in ("allocated_bytes", "reserved_bytes"))
        allocated, reserved = map(max, zip(now, self.peaks[-1] if self.peaks else (0, 0), strict=True))
        return allocated, reserved

    def after_step(self, optimizer: Any, *_: object) -> None:
        if optimizer is not None:
            labels.label_state(optimizer)
        self.steps[id(optimizer)] += 1
        # With several optimizers, a step is over when the one that has stepped least steps again.
        if min(self.steps.values()) <= len(self.peaks) and max(self.steps.values()) < 8 * (len(self.peaks) + 1):
            return
        self.peaks.append(self._peak())
        done = len(self.peaks)
        if self.job.steps is not None:
            if done >= self.job.steps:
                self.stop(f"The script was stopped after step {done}, as asked.")
        elif done > _STEADY_STEPS and self.peaks[-1] == self.peaks[-1 - _STEADY_STEPS]:
            self.stop(
                f"The script was stopped after step {done}, when the peak had held for {_STEADY_STEPS} steps. What "
                "comes later, such as evaluation or a longer batch, is not counted: --steps N runs further."
            )
        elif done >= _MOST_STEPS:
            growth = (self.peaks[-1][0] - self.peaks[-1 - _STEADY_STEPS][0]) // _STEADY_STEPS
            self.stop(
                f"The script was stopped after step {done} with its peak still growing, by {growth:,} bytes a step. "
                "It may be keeping tensors from earlier steps: --steps N runs further."
            )

    def after_backward(self) -> None:
        if not self.optimizers:  # the script updates its weights by hand
            self.after_step(None)

    def run_out_of_events(self, *_: object) -> NoReturn:
        """Before the first step the peak says little, unless it is too high already."""
        reason = f"The script was stopped after {_MOST_EVENTS:,} allocator events, the most that a report takes."
        if self.optimizers and not self.peaks and not any(ledger.first_failure for ledger in cards.ledgers):
            print(f"vgpu fit: {reason} Its optimizer had not stepped: shorten what comes before.", file=sys.stderr)
            self.has_reported = True
            self.stop(reason, status=1)
        self.stop(reason)

    def stop(self, reason: str, status: int = 0) -> NoReturn:
        """No exception is raised, since the script might catch it, or save a checkpoint on its way out."""
        self.report(reason)
        for child in multiprocessing.active_children():
            child.terminate()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(status)

    def _notes(self) -> list[str]:
        notes = []
        if shapes.worst_cases:
            notes.append(
                f"Some shapes depend on values that were skipped, so the worst case was taken for "
                f"{', '.join(sorted(shapes.worst_cases))}. --compute gives the real ones."
            )
        if labels.without_gradients and not self.job.compute:
            notes.append(
                f"{len(labels.without_gradients)} of the optimizer's parameters never got a gradient. If a branch on "
                "skipped values left them out, the real peak is higher: --compute tells."
            )
        if shapes.computed:
            notes.append(f"These ops have no shape function, and ran on zeros: {', '.join(sorted(shapes.computed))}.")
        if compiler.say_once.cache_info().currsize:
            notes.append("torch.compile's graphs ran unfused. On a card, fusing usually lowers the peak.")
        if self.files.kept:
            notes.append(f"These were left as they were: {', '.join(sorted(self.files.kept)[:10])}.")
        if ranks.made:
            notes.append(f"This is one rank of {ranks.made[0]}. NCCL's own buffers are not counted.")
        return notes

    def report(self, *reasons: str) -> None:
        if self.has_reported or os.getpid() != self.process:
            return
        self.has_reported = True
        from vgpu._report import build

        reports = [
            build.from_ledger(
                ledger, cards.profile, self.job.title, labels=labels.by_card[index], notes=[*reasons, *self._notes()]
            )
            for index, ledger in enumerate(cards.ledgers)
            if ledger.events_recorded
        ]
        if self.job.progress:
            print("\r\033[K", end="", file=sys.stderr)
        (self.job.reports / str(self.process)).write_bytes(pickle.dumps(reports))

    def look_on(self) -> None:
        while not self.has_reported:
            time.sleep(0.5)
            if self.job.progress and not self.has_reported:
                text = f"vgpu fit: step {len(self.peaks) + 1}, peak {self._peak()[1] / 2**30:.2f} GiB reserved"
                print(f"\r\033[K{text}", end="\r", file=sys.stderr, flush=True)
            if sum(ledger.events_recorded for ledger in cards.ledgers) > _MOST_EVENTS:
                os.kill(self.process, signal.SIGRTMIN + 7)
                return


def install() -> None:
    job = current()
    watch = _Watch(job)
    if not job.compute:
        library().vgpu_set_largest_computed(shapes.LARGEST_COMPUTED)
    for ledger in cards.ledgers:
        ledger.record_history("all", "alloc")
    # The report needs the whole history, so the script cannot end it.
    vars(torch._C).update(dict.fromkeys(("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"), _ignore))
    labels.install()
    savers.install(watch.files)
    if job.ranks > 1:
        ranks.install()

    start_optimizer = torch.optim.Optimizer.__init__

    def note_optimizer(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        start_optimizer(self, *args, **kwargs)
        watch.optimizers.add(self)

    torch.optim.Optimizer.__init__ = functools.wraps(start_optimizer)(note_optimizer)  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(lambda optimizer, *_: labels.label_inputs(optimizer))
    register_optimizer_step_post_hook(watch.after_step)
    autograd.after_backward.append(watch.after_backward)
    atexit.register(watch.report)
    multiprocessing.util.Finalize(None, watch.report, exitpriority=0)  # its children skip atexit
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGRTMIN + 7, watch.run_out_of_events)
        threading.Thread(target=watch.look_on, daemon=True).start()


def _ignore(*_: object) -> None:
    return None
