"""The registry of rules by op."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from vgpu._cuda.ops.op_call import OpCall
from vgpu.bridge._recipe import When

Check = Callable[[OpCall], None]


class Rule(NamedTuple):
    """`check` must see the calls that meet a condition or have an operand of one of the dtypes. It may see others."""

    check: Check
    when: When
    dtypes: Collection[torch.dtype]
    sparse_dtypes: Collection[torch.dtype]  # count only in calls with a sparse operand


RULES: defaultdict[str, list[Rule]] = defaultdict(list)  # by name, for all overloads


def rule(
    *names: str,
    when: When = When.NEVER,
    dtypes: Collection[torch.dtype] = (),
    sparse_dtypes: Collection[torch.dtype] = (),
) -> Callable[[Check], Check]:
    def add(check: Check) -> Check:
        for name in names:
            RULES[name].append(Rule(check, when, dtypes, sparse_dtypes))
        return check

    return add
