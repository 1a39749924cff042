"""When `vgpu fit` stops a script. Stopping before an optimizer has made its state would understate the peak."""

import itertools

import pytest

from vgpu._fit.steps import Steps


class Stopped(Exception):
    pass


class Optimizer:
    pass


def follow(script, wanted=None, peak=lambda: (1, 1)):
    """A dot is a backward pass. A capital makes an optimizer, and its small letter is a step of it.

    Returns the part that ran, and what the report would say.
    """

    def stop(reason):
        raise Stopped(reason)

    steps, optimizers = Steps(wanted, peak, stop), {}
    for done, letter in enumerate(script, start=1):
        try:
            if letter == ".":
                steps.after_backward()
            elif letter.isupper():
                steps.add_optimizer(optimizers.setdefault(letter, Optimizer()))
            else:
                steps.after_optimizer(optimizers[letter.upper()])
        except Stopped as stopped:
            return script[:done], " ".join([str(stopped), *steps.notes()])
    return None, " ".join(steps.notes())


@pytest.mark.parametrize(
    ("start", "loop", "wanted", "turns", "said"),
    [
        ("A", ".a", None, 4, "step 4, when the peak had held"),
        ("A", "." * 32 + "a", None, 4, "step 4,"),  # accumulation
        ("AB", ".a" * 5 + ".b", None, 4, "step 4,"),  # a critic and a generator
        ("AB", ".a.b", 1, 1, "step 1, as asked"),
        ("ABCDEFGHIJKL", ".abcdefghijkl", 2, 2, "step 2,"),  # one for each parameter
        ("." * 6 + "A", ".a", None, 4, "step 4,"),  # a warm-up comes first
        ("", ".", None, 20, "backward pass 20,"),
        ("", ".", 3, 3, "backward pass 3, as asked"),
        ("AB", ".a", None, 28, "An optimizer never stepped"),
    ],
)
def test_where_a_script_is_stopped(start, loop, wanted, turns, said):
    ran, text = follow(start + loop * 99, wanted)
    assert ran == start + loop * turns and said in text


def test_a_script_that_ends_before_its_first_step():
    assert follow("A..") == (None, "An optimizer never stepped, so its state is not counted.")
    assert follow("A.a") == (None, "")


def test_a_peak_that_keeps_growing():
    reserved = itertools.count(step=1000)
    assert (
        "step 20, with its peak still growing, by 1,000 "
        in follow("A" + ".a" * 99, peak=lambda: (1, next(reserved)))[1]
    )
