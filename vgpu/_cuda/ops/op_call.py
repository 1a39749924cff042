"""An op's call, as the bridge shows it to Python."""

from collections.abc import Iterator
from typing import Any

import torch

from vgpu._cuda.ops import dtypes


class OpCall:
    """Arguments are found by name. Python numbers that stood for tensors are numbers again."""

    def __init__(self, op: str, schema: torch.FunctionSchema, values: list[Any]) -> None:
        self.op, self.name = op, op.partition(".")[0]
        self.parameters = {parameter.name: parameter for parameter in schema.arguments}
        self._values = dict(zip(self.parameters, values, strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def dtype(self, name: str) -> torch.dtype | None:
        return next((dtype for dtype, number in dtypes.NUMBERS.items() if number == self.get(name)), None)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in self._values.items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, torch.Tensor):
                    yield name, item
