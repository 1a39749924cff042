"""Counts the script's training steps, and says when it has run enough of them."""

from collections.abc import Callable
from weakref import WeakSet

from vgpu._fit import settling
from vgpu._fit.settling import Usage

_MOST_STEPS = 20
_MOST_REPEATS = 8  # steps that other optimizers may take while one is waited for


class Steps:
    """A step is over when every optimizer has stepped. Until there is one, each backward pass is a step."""

    def __init__(self, wanted: int | None, measure: Callable[[], Usage], stop: Callable[[], None]) -> None:
        self._wanted, self._measure, self._stop = wanted, measure, stop
        self.usages: list[Usage] = []  # after each step
        self._has_optimizer = self._has_stepped = False
        self._unused: WeakSet[object] = WeakSet()  # optimizers that have never stepped
        self._awaited: WeakSet[object] = WeakSet()  # in this step
        self._done: WeakSet[object] = WeakSet()
        self._repeats = 0

    @property
    def lacks_state(self) -> bool:
        """Whether an optimizer has never stepped, and so has not made its state."""
        return bool(self._unused) or (self._has_optimizer and not self._has_stepped)

    @property
    def covered(self) -> str:
        one, several = ("step", "steps") if self._has_stepped else ("backward pass", "backward passes")
        return f"the first {one}" if len(self.usages) == 1 else f"the first {len(self.usages)} {several}"

    def add_optimizer(self, optimizer: object) -> None:
        if not self._has_optimizer:
            self.usages.clear()  # those passes were a warm-up
        self._has_optimizer = True
        self._unused.add(optimizer)
        self._awaited.add(optimizer)

    def after_backward(self) -> None:
        if not (self._has_stepped or self._unused):
            self._end_step()

    def after_optimizer(self, optimizer: object) -> None:
        self._has_optimizer = self._has_stepped = True  # a copy of one is not constructed
        self._repeats += optimizer in self._done
        self._unused.discard(optimizer)
        self._awaited.discard(optimizer)
        self._done.add(optimizer)
        if not self._awaited or self._repeats >= _MOST_REPEATS:
            self._awaited, self._done, self._repeats = self._done, WeakSet(), 0
            self._end_step()

    def _end_step(self) -> None:
        usage = self._measure()
        if self.usages:  # the script may have reset the ledgers' own peaks
            last = self.usages[-1]
            usage = usage._replace(peak=max(usage.peak, last.peak), reserved=max(usage.reserved, last.reserved))
        self.usages.append(usage)
        if self._has_run_enough():
            self._stop()

    def _has_run_enough(self) -> bool:
        if len(self.usages) >= (self._wanted or _MOST_STEPS):
            return True
        may_allocate_state = bool(self._unused) or not self._has_stepped
        return not (self._wanted or may_allocate_state) and settling.needs_no_more_steps(self.usages)
