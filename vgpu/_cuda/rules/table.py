"""The table of rules by op, and a call as they see it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from vgpu.bridge._recipe import When


class Call:
    """Arguments are found by name. Dtypes are numbers, and Python numbers that stood for tensors are numbers again."""

    def __init__(self, op: str, schema: torch.FunctionSchema, values: list[Any]) -> None:
        self.op, self.name = op, op.partition(".")[0]
        self.parameters = {parameter.name: parameter for parameter in schema.arguments}
        self._values = dict(zip(self.parameters, values, strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in self._values.items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, torch.Tensor):
                    yield name, item


Check = Callable[[Call], None]


class Rule(NamedTuple):
    """`check` must see the calls that meet a condition or have an operand of one of the dtypes. It may see others."""

    check: Check
    when: When
    dtypes: Collection[torch.dtype]


RULES: defaultdict[str, list[Rule]] = defaultdict(list)  # by name, for all overloads


def rule(*names: str, when: When = When.NEVER, dtypes: Collection[torch.dtype] = ()) -> Callable[[Check], Check]:
    def add(check: Check) -> Check:
        for name in names:
            RULES[name].append(Rule(check, when, dtypes))
        return check

    return add
