"""The values that cross between the dispatcher and a user's kernel."""

from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from vgpu._backend import pools
from vgpu.bridge._library import library

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def on_device(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.device.type == pools.NAME]


def with_numbers_wrapped(op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The 2 of `x + 2` reaches a Python kernel as a number, and must go back as the tensor that it was."""
    types = {argument.name: argument.type for argument in op._schema.arguments}

    def wrap(name: str, value: Any) -> Any:
        if type(value) not in _NUMBER_DTYPES or str(types.get(name)) not in ("Tensor", "Optional[Tensor]"):
            return value
        dtype = torch.uint64 if type(value) is int and value >= 1 << 63 else _NUMBER_DTYPES[type(value)]
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
        library().vgpu_wrap_number(tensor._cdata)
        return tensor

    named = [wrap(name, value) for name, value in zip(types, args, strict=False)]
    return (*named, *args[len(named) :]), {name: wrap(name, value) for name, value in kwargs.items()}


def as_result(op: OpOverload, result: Any, args: Any, kwargs: Any, built_in_results: WeakTensorKeyDictionary) -> Any:
    """Makes what a kernel returned into what the op's schema promises."""
    schema, returns = op._schema, op._schema.returns
    given = {**dict(zip((argument.name for argument in schema.arguments), args, strict=False)), **kwargs}
    written = [argument for argument in schema.arguments if argument.is_write and argument.name in given]
    if returns and len(written) == len(returns) and all(value.alias_info for value in returns):
        targets = tuple(given[argument.name] for argument in written)
        if result is not None:
            for argument, value in zip(written, result if len(written) > 1 else [result], strict=True):
                _store(given[argument.name], value, may_resize=argument.is_out)
        return targets if len(targets) > 1 else targets[0]
    if result is None and returns and not str(returns[0].type).startswith("Optional"):
        raise TypeError(f"the kernel for {op} returned None, but the op is {schema}")
    operands = tensors_in((args, kwargs))
    device = kwargs.get("device") or next((tensor.device for tensor in on_device(operands)), None)
    device = device or next((value for value in args if isinstance(value, torch.device)), pools.NAME)

    def as_tensor(value: Any, may_alias: bool) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return torch.tensor(np.asarray(value).copy(), device=device)
        if not isinstance(value, torch.Tensor) or value in built_in_results:
            return value
        if any(_share_memory(value, operand) for operand in operands):
            if may_alias:
                return value
            value = value.clone()  # or a later write to the result would change the operand, and so would autograd
        return value.to(device) if value.is_cpu else value

    def convert(promise: Any, value: Any) -> Any:
        if "Tensor" in str(promise.type):
            return tree_map(lambda leaf: as_tensor(leaf, promise.alias_info is not None), value)
        return value.item() if isinstance(value, np.generic) else value

    if len(returns) == 1:
        return convert(returns[0], result)
    is_complete = isinstance(result, list | tuple) and len(result) == len(returns)
    return tuple(map(convert, returns, result)) if is_complete else result  # torch says what is wrong with it


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (torch._C._has_storage(first) and torch._C._has_storage(second)):
        return first is second
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def _store(target: torch.Tensor, value: Any, *, may_resize: bool) -> None:
    """Torch returns the operand of an in-place or `out` op whatever its kernel returns, so the values must be there."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise TypeError(f"the kernel for an op that writes to its operand must return values or None, not {value!r}")
    if value is not target:
        source = value if isinstance(value, torch.Tensor) else torch.tensor(np.asarray(value).copy(), device="cpu")
        if may_resize and target.shape != source.shape:
            target.resize_(source.shape)
        target.copy_(source)
