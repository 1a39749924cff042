"""Which operands may be on another device than the rest.

Torch generates a strict check for most ops. The others are marked NoCheck in its table: they are built on
TensorIterator, which takes one 0-dim CPU input, or have checks of their own, which are listed here.
"""

from collections.abc import Callable

import torch

from vgpu._backend.routes import ANY_DEVICE
from vgpu._cuda.ops import native_functions
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules import availability

_MIXED = "Expected all tensors to be on the same device, but "

# Arguments that the kernel moves or reads itself, wherever they are.
_ANYWHERE = {
    **ANY_DEVICE,
    "bernoulli_": {"p"},
    "fill_": {"self", "value"},
    "masked_fill_": {"value"},
    "index_fill_": {"value"},
}
_ANY_NUMBER_OF_SCALARS = ("where", "_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")
# The pointwise ops that take a 0-dim CPU input are binary, but for these arguments.
_SCALAR_OF_THREE = {"addcmul": "tensor2", "lerp": "weight"}
_NO_SCALARS = {"mse_loss", "smooth_l1_loss", "binary_cross_entropy", "binomial", "addcdiv", "addcdiv_"}


def _check_indices(call: OpCall) -> None:
    device = call["self"].device
    if any(index is not None and not index.is_cpu and index.device != device for index in call["indices"]):
        raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({device})")


def _check_mask(call: OpCall) -> None:
    if "value" in dict(call.tensors()) and call["self"].is_cpu:
        raise RuntimeError("masked_fill_: Expected inputs to be on same device")
    if call["mask"].device != call["self"].device:
        raise RuntimeError(
            "expected self and mask to be on the same device, but got mask on "
            f"{call['mask'].device} and self on {call['self'].device}"
        )


def check_convolution_types(call: OpCall) -> None:
    source = call["input"].type()
    for name in ("weight", "bias"):
        if call[name] is not None and call[name].type() != source:
            raise RuntimeError(f"Input type ({source}) and {name} type ({call[name].type()}) should be the same")


_OWN_CHECKS: dict[str, Callable[[OpCall], None]] = {
    "index": _check_indices,
    "_index_put_impl_": _check_indices,
    "masked_fill_": _check_mask,
    "convolution": check_convolution_types,
    "_convolution": check_convolution_types,
}


def check(call: OpCall) -> None:
    operands = list(call.tensors())
    if len({tensor.device for _, tensor in operands}) < 2:
        return
    if call.name.startswith("_foreach_"):
        return _check_by_index(call)
    key = f"{availability.key_prefix(call)}CUDA"
    if native_functions.checks_devices(call.op, key):
        _check_as_generated(call, key, operands)
    if own_check := _OWN_CHECKS.get(call.name):
        own_check(call)
    operands = [(name, tensor) for name, tensor in operands if name not in _ANYWHERE.get(call.name, ())]
    if call.name == "_index_put_impl_" and not (isinstance(values := call["values"], torch.Tensor) and values.dim()):
        return None  # it moves a single value itself
    scalars = [name for name, tensor in operands if _may_be_scalar(call, name, tensor)]
    if not call.name.startswith(_ANY_NUMBER_OF_SCALARS):
        del scalars[1:]
    devices = [tensor.device for name, tensor in operands if name not in scalars]
    card = next((device for device in devices if device.type == "cuda"), None)
    if card and (other := next((device for device in devices if device != card), None)):
        raise RuntimeError(f"{_MIXED}found at least two devices, {card} and {other}!")
    if not card and devices and call.name != "fill_":
        raise RuntimeError(f"{_MIXED}found at least two devices, cuda:{torch.cuda.current_device()} and cpu!")


def _check_by_index(call: OpCall) -> None:
    """A card's error for these is the first sentence alone, which does not say that the lists may span devices."""
    lists = [call[name] for name, parameter in call.parameters.items() if str(parameter.type) == "List[Tensor]"]
    for entry in zip(*lists, strict=False):
        devices = sorted({str(tensor.device) for tensor in entry if tensor.is_cuda or tensor.dim()}, reverse=True)
        if len(devices) > 1:
            raise RuntimeError(
                f"{_MIXED}found at least two devices, {devices[0]} and {devices[1]}! Tensors of the same index must "
                f"be on the same device in {call.name}."
            )


def _check_as_generated(call: OpCall, key: str, operands: list[tuple[str, torch.Tensor]]) -> None:
    outs = [operand for operand in operands if call.parameters[operand[0]].is_out]
    checked = outs + [operand for operand in operands if not call.parameters[operand[0]].kwarg_only]
    for name, tensor in checked:
        if tensor.device != checked[0][1].device:
            overload = call.op.partition(".")[2]
            raise RuntimeError(
                f"{_MIXED}got {name} is on {tensor.device}, different from other tensors on {checked[0][1].device} "
                f"(when checking argument in method wrapper_{key}_{overload}_{call.name})"
            )


def _may_be_scalar(call: OpCall, name: str, tensor: torch.Tensor) -> bool:
    alias = call.parameters[name].alias_info
    if not tensor.is_cpu or tensor.dim() or call[name] is not tensor or (alias and alias.is_write):
        return False
    if call.name in _NO_SCALARS or _SCALAR_OF_THREE.get(call.name.rstrip("_"), name) != name:
        return False
    inputs = [p for p in call.parameters.values() if not p.is_out and "Tensor" in str(p.type)]
    return len(inputs) > 1
