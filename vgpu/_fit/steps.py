"""Counts the script's training steps, and says when it has run enough of them."""

from collections.abc import Callable
from weakref import WeakSet

_STEADY_STEPS = 3
_MOST_STEPS = 20
_MOST_REPEATS = 8  # steps that other optimizers may take while one is waited for


class Steps:
    """A step is over when every optimizer has stepped. Until there is one, each backward pass is a step."""

    def __init__(self, wanted: int | None, peak: Callable[[], tuple[int, int]], stop: Callable[[str], None]) -> None:
        self._wanted, self._peak, self._stop = wanted, peak, stop
        self.peaks: list[tuple[int, int]] = []  # allocated and reserved, after each step
        self._has_optimizer = self._has_stepped = False
        self._unused: WeakSet[object] = WeakSet()  # optimizers that have never stepped
        self._awaited: WeakSet[object] = WeakSet()  # in this step
        self._done: WeakSet[object] = WeakSet()
        self._repeats = 0

    @property
    def awaits_first(self) -> bool:
        return self._has_optimizer and not self._has_stepped

    def add_optimizer(self, optimizer: object) -> None:
        if not self._has_optimizer:
            self.peaks.clear()  # those passes were a warm-up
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
        # The script may reset the ledgers' own peaks.
        allocated, reserved = map(max, zip(self._peak(), self.peaks[-1] if self.peaks else (0, 0), strict=True))
        self.peaks.append((allocated, reserved))
        if reason := self._reason_to_stop():
            counted = "step" if self._has_stepped else "backward pass"
            self._stop(f"The script was stopped after {counted} {len(self.peaks)}, {reason}")

    def _reason_to_stop(self) -> str | None:
        done = len(self.peaks)
        if self._wanted is not None:
            return "as asked." if done >= self._wanted else None
        may_allocate_state = bool(self._unused) or not self._has_stepped
        if done <= _STEADY_STEPS or (may_allocate_state and done < _MOST_STEPS):
            return None
        growth = max(now - then for now, then in zip(self.peaks[-1], self.peaks[-1 - _STEADY_STEPS], strict=True))
        if not growth:
            return (
                f"when the peak had held for {_STEADY_STEPS} steps. What comes later, such as evaluation or a longer "
                "batch, is not counted: --steps N runs further."
            )
        if done < _MOST_STEPS:
            return None
        return (
            f"with its peak still growing, by {growth // _STEADY_STEPS:,} bytes a step. It may be keeping tensors from "
            "earlier steps: --steps N runs further."
        )

    def notes(self) -> list[str]:
        unused = self._unused or self.awaits_first
        return ["An optimizer never stepped, so its state is not counted."] if unused else []
