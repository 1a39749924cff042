"""The registry of temporaries by op."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from vgpu._cuda.ops.op_call import OpCall
from vgpu.bridge._recipe import Temporaries


class Temporary(NamedTuple):
    """A plain number stands for one with only its first field."""

    nbytes: int  # if negative, the newest of that size is freed. The others are freed as the op ends.
    card: int = -1  # by default, the op's own
    per_result_elements: int = 0  # if given, `nbytes` is for each so many elements of the first result


Sizes = Iterator[int | Temporary]


class Entry(NamedTuple):
    when: Temporaries
    sizes: Callable[[OpCall], Sizes]


BY_OP: dict[str, Entry] = {}  # by name, for all overloads


def takes(when: Temporaries, *names: str) -> Callable[[Callable[[OpCall], Sizes]], Callable[[OpCall], Sizes]]:
    def add(sizes: Callable[[OpCall], Sizes]) -> Callable[[OpCall], Sizes]:
        BY_OP.update(dict.fromkeys(names, Entry(when, sizes)))
        return sizes

    return add


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, step: int) -> int:
    return divide_up(number, step) * step
