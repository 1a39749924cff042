"""Hooks into the script's process, ends it when it has run enough, and leaves the report."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from vgpu._backend import autograd
from vgpu._cuda import cards, compiler
from vgpu._fit import files, labels, ranks, savers, shapes
from vgpu._fit.job import Job, current
from vgpu._fit.steps import Steps
from vgpu.bridge._library import library

_MOST_EVENTS = 2_000_000

_exit = os._exit


def _peak() -> tuple[int, int]:
    stats = [ledger.stats() for ledger in cards.ledgers]
    allocated, reserved = (sum(s[name]["all"]["peak"] for s in stats) for name in ("allocated_bytes", "reserved_bytes"))
    return allocated, reserved


def _events() -> int:
    return sum(ledger.events_recorded for ledger in cards.ledgers)


class _Watch:
    def __init__(self, job: Job) -> None:
        self.job, self.steps = job, Steps(job.steps, _peak, self.stop)
        self.has_reported = False

    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        labels.label_state(optimizer)
        self.steps.after_optimizer(optimizer)

    def after_fork(self) -> None:
        """The child can use the cards only if its parent has not."""
        self.has_reported |= _events() > 0

    def run_out_of_events(self, *_: object) -> NoReturn:
        """Before the first step the peak says little, unless it is too high already."""
        reason = f"The script was stopped after {_MOST_EVENTS:,} allocator events, the most that a report takes."
        if self.steps.awaits_first and not any(ledger.first_failure for ledger in cards.ledgers):
            print(f"vgpu fit: {reason} Its optimizer had not stepped: shorten what comes before.", file=sys.stderr)
            self.has_reported = True
            self.stop(reason, status=1)
        self.stop(reason)

    def stop(self, reason: str, status: int = 0) -> NoReturn:
        """No exception is raised, since the script might catch it, or save a checkpoint on its way out."""
        self.report(reason)
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):  # the script may have closed it, or put anything there
                stream.flush()  # type: ignore[union-attr]
        for child in multiprocessing.active_children():
            child.terminate()
        _exit(status)

    def exit(self, status: int) -> NoReturn:
        """In place of os._exit, which skips atexit, and is how multiprocessing ends a forked child."""
        try:
            self.report()
        finally:
            _exit(status)

    def _notes(self) -> list[str]:
        notes = self.steps.notes()
        if shapes.worst_cases:
            notes.append(
                f"Some shapes depend on values that were skipped, so the worst case was taken for "
                f"{', '.join(sorted(shapes.worst_cases))}. --compute gives the real ones."
            )
        if shapes.even_routings:
            notes.append(
                f"Masks over the picks of a topk were taken for those of {max(shapes.even_routings)} experts, and as a "
                "likely worst case each got twice an even share. --compute gives the real shares."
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
        if ranks.made:
            notes.append(f"This is one rank of {ranks.made[0]}. NCCL's own buffers are not counted.")
        return notes

    def report(self, *reasons: str) -> None:
        if self.has_reported or not _events():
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
        (self.job.reports / str(os.getpid())).write_bytes(pickle.dumps(reports))

    def look_on(self) -> None:
        while not self.has_reported:
            time.sleep(0.5)
            if self.job.progress and _events() and not self.has_reported:
                text = f"vgpu fit: step {len(self.steps.peaks) + 1}, peak {_peak()[1] / 2**30:.2f} GiB reserved"
                print(f"\r\033[K{text}", end="\r", file=sys.stderr, flush=True)
            if _events() > _MOST_EVENTS:
                os.kill(os.getpid(), signal.SIGRTMIN + 7)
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
    savers.install(files.install())
    if job.ranks > 1:
        ranks.install()

    start_optimizer = torch.optim.Optimizer.__init__

    def note_optimizer(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        start_optimizer(self, *args, **kwargs)
        watch.steps.add_optimizer(self)

    torch.optim.Optimizer.__init__ = functools.wraps(start_optimizer)(note_optimizer)  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(lambda optimizer, *_: labels.label_inputs(optimizer))
    register_optimizer_step_post_hook(watch.after_optimizer)
    autograd.after_backward.append(watch.steps.after_backward)
    atexit.register(watch.report)
    os._exit = watch.exit
    os.register_at_fork(after_in_child=watch.after_fork)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGRTMIN + 7, watch.run_out_of_events)
        threading.Thread(target=watch.look_on, daemon=True).start()


def _ignore(*_: object) -> None:
    return None
