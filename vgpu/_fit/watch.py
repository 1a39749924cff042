"""Hooks into the script's process, ends it when it has run enough, and leaves the report."""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from vgpu import _patching
from vgpu._backend import autograd
from vgpu._cuda import cards, races
from vgpu._cuda.device_code import launch
from vgpu._fit import compiling, dry_run, estimates, labels, modules, notes, offload, other_cards, ranks, weights
from vgpu._fit.job import Job, current
from vgpu._fit.pace import history, left_out, shortcuts, stopping
from vgpu._fit.pace.clock import Clock
from vgpu._fit.pace.settling import Usage
from vgpu._fit.pace.steps import Steps
from vgpu._report.report import Report, cut_short, partial
from vgpu.bridge._library import library

_STOP = signal.SIGRTMIN + 7

_exit = os._exit


def _usage() -> Usage:
    stats = [ledger.stats() for ledger in cards.ledgers]

    def total(name: str, figure: str) -> int:
        return sum(each[f"{name}_bytes"]["all"][figure] for each in stats)

    peaks = total("requested", "peak"), total("reserved", "peak")
    events = [ledger.events_recorded for ledger in cards.ledgers]
    blocks = sum(each["allocation"]["large_pool"]["current"] for each in stats)
    return Usage(*peaks, total("requested", "current"), total("requested", "allocated"), events, blocks)


class _Watch:
    def __init__(self, job: Job) -> None:
        self.job, self.clock = job, Clock(job.started, job.time_limit)
        self.steps = Steps(job.steps, self.clock, _usage, self.stop_after_step)
        self.has_reported = False

    def make_optimizer(self, original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.steps.add_optimizer(optimizer)

    def before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        labels.label_inputs(optimizer)
        offload.note_trained_on_the_cpu(optimizer)

    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        labels.label_state(optimizer)
        self.steps.after_optimizer(optimizer)

    def after_fork(self) -> None:
        """A forked child can use the cards only if its parent has not started CUDA."""
        self.has_reported |= stopping.events() > 0

    def start(self) -> None:
        """Called as CUDA starts. If this process is killed, its empty file shows that a report is missing."""
        (self.job.reports / str(os.getpid())).touch()
        threading.Thread(target=self.look_on, daemon=True).start()

    def stop_after_step(self) -> None:
        if stopping.events():  # or it trains on the CPU so far
            self.stop(self.steps.covered, stopping.doubt_after_step(self.steps))

    def stop_in_between(self, *_: object) -> None:
        if not self.has_reported:
            covered = self.steps.covered if self.steps.usages else f"the first {stopping.events():,} allocator events"
            self.stop(covered, stopping.doubt_in_between(self.steps))

    def stop(self, covered: str, doubt: str | None) -> NoReturn:
        """No exception is raised, since the script might catch it, or save a checkpoint on its way out."""
        advice = f"A higher {'--steps' if self.job.steps else '--time-limit'} runs further."
        if stopping.events() > stopping.MOST_EVENTS:
            advice = "That is the most that a report takes, so give the script a shorter job with the same shapes."
        note = f"The script was stopped there. What comes later is not counted. {advice}"
        self.answer("settled", covered, doubt, [note])
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):  # the script may have closed it, or put anything there
                stream.flush()  # type: ignore[union-attr]
        for child in multiprocessing.active_children():
            child.terminate()
        _exit(0)

    def finish(self) -> None:
        if self.has_reported or not (stopping.events() or torch.cuda.is_initialized()):
            return
        if self.has_skipped and notes.could_come_from_values(getattr(sys, "last_value", None)):
            self.job.may_need_values.touch()
        if self.steps.settled_part or left_out.of_loops:
            self.job.settled_part.write_text(self.steps.settled_part or "the script up to its failure")
        if not left_out.of_loops:
            return self.answer("finished", "the whole script")
        note = "What the script does only in a step that was left out is not counted. A higher --time-limit runs more."
        self.answer("settled", "the script to its end, with loops shortened", remarks=[note])

    def exit(self, status: int) -> NoReturn:
        """In place of os._exit, which skips atexit, and is how multiprocessing ends a forked child."""
        try:
            self.finish()
        finally:
            _exit(status)

    @property
    def has_skipped(self) -> bool:
        return not self.job.compute and notes.has_skipped()

    def reports(self) -> list[Report]:
        from vgpu._report import build

        self.has_reported = True
        remarks, differences = notes.of_run(self.steps, self.has_skipped), other_cards.of_run()
        reports = [
            build.from_ledger(
                ledger,
                estimates.own_card(index),
                self.job.title,
                labels=labels.by_card[index],
                seen=modules.seen(index, [usage.events[index] for usage in self.steps.usages]),
                notes=[*remarks, *estimates.notes(index)],
                differences=estimates.on_other_cards(index, differences),
                margin=estimates.margin(index),
                optional=estimates.workspaces[index],
                thinned=history.to_thin(ledger, [usage.events[index] for usage in self.steps.usages]),
            )
            for index, ledger in enumerate(cards.ledgers)
            if ledger.events_recorded
        ]
        return [dataclasses.replace(report, offloaded=offload.total()) for report in reports]

    def answer(self, ended: str, covered: str, doubt: str | None = None, remarks: Sequence[str] = ()) -> None:
        reports = [
            dataclasses.replace(
                report, ended=ended, covered=covered, notes=[*remarks, *report.notes], extrapolated=left_out.sentences()
            )
            for report in self.reports()
        ]
        if reason := f"it was stopped while {doubt}" if doubt else next(iter(left_out.doubts), None):
            reports = [cut_short(report, reason) for report in reports]
        elif reason := launch.doubt():
            reports = [partial(report, reason) for report in reports]
        if self.job.progress:
            print("\r\033[K", end="", file=sys.stderr)
        unfinished = self.job.reports / f".{os.getpid()}"
        unfinished.write_bytes(pickle.dumps(reports))
        unfinished.replace(self.job.reports / str(os.getpid()))

    def look_on(self) -> None:
        while not self.has_reported:
            time.sleep(0.5)
            if self.job.progress and stopping.events() and not self.has_reported:
                text = f"vgpu fit: step {len(self.steps.usages) + 1}, peak {_usage().reserved / 2**30:.2f} GiB reserved"
                print(f"\r\033[K{text}", end="\r", file=sys.stderr, flush=True)
            if (
                stopping.events()
                and stopping.is_due(self.job, self.clock, self.steps)
                and callable(signal.getsignal(_STOP))
            ):
                os.kill(os.getpid(), _STOP)
                return


def install() -> None:
    job = current()
    watch = _Watch(job)
    if not job.compute:
        library().vgpu_set_largest_computed(dry_run.LARGEST_COMPUTED)
    for ledger in cards.ledgers:
        ledger.record_history("all", "alloc")
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        _patching.replace(torch._C, name, _ignore, "fit needs the whole history, so the script cannot end it")
    races.turn_off()  # skipped work would make it guess
    compiling.install()
    estimates.install()
    labels.install()
    modules.install()
    offload.install()
    weights.install(job.compute)
    other_cards.install()
    shortcuts.install(job, watch.clock, watch.steps, _usage)
    if job.ranks > 1:
        ranks.install(job)

    _patching.wrap(
        torch.optim.Optimizer, "__init__", watch.make_optimizer, "fit waits until each optimizer has stepped"
    )
    register_optimizer_step_pre_hook(watch.before_optimizer)
    register_optimizer_step_post_hook(watch.after_optimizer)
    autograd.after_backward.append(watch.steps.after_backward)
    torch.cuda._lazy_call(watch.start)
    atexit.register(watch.finish)
    _patching.replace(os, "_exit", watch.exit, "fit reports first, since this skips atexit")
    os.register_at_fork(after_in_child=watch.after_fork)
    if threading.current_thread() is threading.main_thread():
        signal.signal(_STOP, watch.stop_in_between)


def _ignore(*_: object) -> None:
    return None
