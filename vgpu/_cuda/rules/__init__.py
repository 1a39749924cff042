"""What a card refuses. The bridge shows `check` only the calls that may break a rule."""

from vgpu._cuda import cards
from vgpu._cuda.call import Call
from vgpu._cuda.rules import arguments, availability, determinism, dtypes, placement, syncs
from vgpu._cuda.rules.table import RULES

__all__ = ["RULES", "arguments", "check", "determinism", "dtypes", "syncs"]


@cards.compared("refusal")
def check(call: Call) -> None:
    availability.check(call)
    placement.check(call)
    for rule in RULES.get(call.name, ()):
        rule.check(call)
