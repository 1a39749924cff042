"""When `vgpu fit` stops a script. Stopping before an optimizer has made its state would understate the peak."""

import itertools

import pytest

from tests.helpers import MiB
from vgpu._fit import settling
from vgpu._fit.settling import Usage
from vgpu._fit.steps import Steps


class Stopped(Exception):
    pass


class Optimizer:
    pass


def steady():
    return (Usage(1, 1, 1, total) for total in itertools.count(step=MiB))


def follow(script, wanted=None, usages=None):
    """A dot is a backward pass. A capital makes an optimizer, and its small letter is a step of it.

    Returns the part that ran, and the steps.
    """

    def stop():
        raise Stopped

    steps, optimizers = Steps(wanted, (usages or steady()).__next__, stop), {}
    for done, letter in enumerate(script, start=1):
        try:
            if letter == ".":
                steps.after_backward()
            elif letter.isupper():
                steps.add_optimizer(optimizers.setdefault(letter, Optimizer()))
            else:
                steps.after_optimizer(optimizers[letter.upper()])
        except Stopped:
            return script[:done], steps
    return None, steps


@pytest.mark.parametrize(
    ("start", "loop", "wanted", "turns", "covered"),
    [
        ("A", ".a", None, 5, "5 steps"),
        ("A", "." * 32 + "a", None, 5, "5 steps"),  # accumulation
        ("AB", ".a" * 5 + ".b", None, 5, "5 steps"),  # a critic and a generator
        ("AB", ".a.b", 1, 1, "first step"),
        ("ABCDEFGHIJKL", ".abcdefghijkl", 2, 2, "2 steps"),  # one for each parameter
        ("." * 6 + "A", ".a", None, 5, "5 steps"),  # a warm-up comes first
        ("", ".", None, 20, "20 backward passes"),
        ("", ".", 3, 3, "3 backward passes"),
        ("AB", ".a", None, 28, "20 steps"),
    ],
)
def test_where_a_script_is_stopped(start, loop, wanted, turns, covered):
    ran, steps = follow(start + loop * 99, wanted)
    assert ran == start + loop * turns and steps.covered.endswith(covered)


def test_an_optimizer_that_has_not_stepped():
    assert [follow(script)[1].lacks_state for script in ("A..", "A.a", "..")] == [True, False, False]


def usages(work, leak=0):
    """Of steps that each request so many MiB, and keep `leak` bytes."""
    totals, peaks = itertools.accumulate(work), itertools.accumulate(work, max)
    figures = enumerate(zip(peaks, totals, strict=True))
    return (Usage(peak * MiB + i * leak, peak * MiB, i * leak, total * MiB) for i, (peak, total) in figures)


@pytest.mark.parametrize(
    ("work", "leak", "wanted", "turns", "doubt"),
    [
        ([9] + [5] * 30, 0, None, 5, None),
        ([9] + [5] * 30, 4, None, 5, None),  # a list of losses
        ([9, 7] + [5] * 30, 0, None, 10, None),  # DDP rebuilds its buckets in the second
        ([9] + [5, 7] * 30, 0, None, 7, None),  # an evaluation after every other step
        ([9] + [5, 5, 7] * 30, 0, None, 10, None),
        ([9] + [5] * 30, MiB, None, 20, "rose, by 1.00 MiB a step"),
        ([99] + [5] * 30, 4096, None, 20, "rose"),
        ([99] + [number * 7 % 23 for number in range(30)], 0, None, 20, "varied"),  # though the peak holds
        ([9, 3, 4] + [5] * 3 + list(range(30)), 0, None, 20, "varied"),
        ([9] + [5] * 30, 0, 1, 1, "second step"),
        ([9] + [12] * 30, 0, 2, 2, None),
        ([9] + [12] * 30, MiB, 2, 2, "rose"),
        ([9] + [12] * 30, 0, 3, 3, None),
        ([9, 5, 6], 0, 3, 3, "varied"),
    ],
)
def test_whether_a_run_has_settled(work, leak, wanted, turns, doubt):
    _, steps = follow("A" + ".a" * 99, wanted, usages(work, leak))
    found = settling.doubt_about_steps(steps.usages)
    assert len(steps.usages) == turns and (doubt in found if doubt else found is None)


def events(sizes, keep=False):
    actions = ["alloc"] if keep else ["alloc", "free_requested"]
    return [{"action": action, "size": size * MiB} for size in sizes for action in actions]


def test_a_run_that_has_no_steps():
    assert settling.doubt_about_events(events([9], keep=True) + events([1, 2] * 30)) is None
    assert "rose" in settling.doubt_about_events(events(range(60)))
    assert "rose" in settling.doubt_about_events(events([1] * 60, keep=True))
    assert "varied" in settling.doubt_about_events(events([99, 1] * 25 + [99, 2] * 5))
