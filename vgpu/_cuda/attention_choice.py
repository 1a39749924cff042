"""Which fused attention kernel a card would pick, after torch's sdp_utils.cpp."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vgpu._cuda import cards

_MATH, _FLASH, _EFFICIENT, _CUDNN = range(4)
_DEFAULT_ORDER = [_FLASH, _EFFICIENT, _MATH, _CUDNN]
_HALVES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}

_capability = cards.profile.capability
_efficient_groups_heads = torch.__version__ >= "2.14"


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


# Each of these yields the reasons why a kernel cannot be used. Only the first is ever asked for.


def _shared(p: _Operands, dtypes: dict[torch.dtype, str], groups_heads: bool, any_stride: bool) -> Iterator[str]:
    query, key, value = p[:3]
    if not query.dim() == key.dim() == value.dim() == 4:
        yield (
            f"All fused kernels requires query, key and value to be 4 dimensional, but got Query dim: {query.dim()}, "
            f"Key dim: {key.dim()}, Value dim: {value.dim()} instead."
        )
    if query.dtype not in dtypes or not query.dtype == key.dtype == value.dtype:
        yield f"Expected query, key and value to all be of dtype: {{{', '.join(dtypes.values())}}}. Got {query.dtype}."
    if any(tensor.is_nested for tensor in p[:3]):
        if any(tensor.layout == torch.strided for tensor in p[:3]):
            yield "vgpu's fused kernels take nested tensors of the jagged layout only."
        return
    if not query.size(0) == key.size(0) == value.size(0):
        yield "For dense inputs, both fused kernels require query, key and value to have the same batch_size."
    if key.size(1) != value.size(1) or (query.size(1) != key.size(1) and not (p.enable_gqa and groups_heads)):
        yield "For dense input, both fused kernels require query, key and value to have the same num_heads."
    if key.size(1) and query.size(1) % key.size(1):
        yield "The number of heads in key/value must divide number of heads in query."
    if query.size(2) == 0 or key.size(2) == 0:
        yield "All fused kernels do not support zero seq_len_q or seq_len_kv."
    strided = [*(() if any_stride and query.size(3) == 1 else p[:3]), *([] if p.attn_mask is None else [p.attn_mask])]
    if any(tensor.dim() and tensor.stride(-1) != 1 for tensor in strided):
        yield "All fused kernels require the last dimension of the input to have stride 1."


def _too_old(name: str) -> Iterator[str]:
    if _capability < (8, 0):
        yield (
            f"{name} only supports gpu architectures in the range [sm80, sm121]. Attempting to run on a sm "
            f"{_capability[0]}.{_capability[1]} gpu."
        )


def _against_flash(p: _Operands) -> Iterator[str]:
    if not torch._C._get_flash_sdp_enabled():
        yield "Flash attention has been runtime disabled."
    if p.attn_mask is not None:
        yield "Flash Attention does not support non-null attn_mask."
    yield from _too_old("Flash attention")
    yield from _shared(p, _HALVES, groups_heads=True, any_stride=True)
    width = p.query.size(-1)
    if not width == p.key.size(-1) == p.value.size(-1) or width > 256:
        yield "Flash attention requires q,k,v to have the same last dimension and to be less than or equal to 256."
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in p[:3])
    if trains and _capability in ((8, 6), (8, 9), (12, 0)) and (192 < width <= 224 or (width > 224 and p.dropout)):
        yield "Flash attention currently doesn't support training with head_dim above 192 on this architecture."
    if p.is_causal and not p.query.is_nested and p.query.size(2) != p.key.size(2):
        yield "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k."


def _against_efficient(p: _Operands) -> Iterator[str]:
    if not torch._C._get_mem_efficient_sdp_enabled():
        yield "Memory Efficient attention has been runtime disabled."
    dtypes = {torch.float32: "Float", **(_HALVES if _capability >= (8, 0) else {torch.float16: "Half"})}
    yield from _shared(p, dtypes, groups_heads=_efficient_groups_heads, any_stride=False)
    step = 8 if p.query.itemsize == 2 else 4 if _capability >= (8, 0) else 1
    widths = [tensor.size(-1) for tensor in p[:3]]
    if widths[0] != widths[1] or any(width == 0 or width % step for width in widths):
        yield f"Mem efficient attention requires last dimension of inputs to be divisible by {step}."


def _against_cudnn(p: _Operands) -> Iterator[str]:
    if not torch._C._get_cudnn_sdp_enabled():
        yield "cuDNN attention has been runtime disabled."
    yield from _too_old("cuDNN MHA")
    if any(tensor.is_nested for tensor in p[:3]):
        yield "Experimental cuDNN SDPA nested tensor support is not enabled."
    yield from _shared(p, _HALVES, groups_heads=True, any_stride=True)
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        yield "cuDNN SDPA is not deterministic."
    limit = 256 if _capability[0] in (9, 10) else 128
    if any(tensor.size(-1) > limit or tensor.size(-1) % 8 for tensor in p[:3]):
        yield f"head_dim should be no more than {limit} and a multiple of 8"
    if p.key.size(2) == 1:
        yield "cudnn SDPA does not support key/value sequence length 1."
    if p.query.size(2) == 1 and p.dropout:
        yield "cudnn SDPA does not support query sequence length 1 with dropout."
    if p.attn_mask is not None and (p.attn_mask.requires_grad or p.attn_mask.dim() not in (2, 4)):
        yield "cuDNN SDPA takes a 2d or 4d attn_mask that needs no gradient."


_KERNELS = {
    _EFFICIENT: ("Memory efficient", _against_efficient),
    _FLASH: ("Flash attention", _against_flash),
    _CUDNN: ("cuDNN attention", _against_cudnn),
}


def choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    operands = _Operands(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    order = torch._C._get_sdp_priority_order()
    if _capability[0] in (9, 10) and order[:4] == _DEFAULT_ORDER:
        order = [_CUDNN, *order]
    for backend in order:
        if backend == _MATH and torch._C._get_math_sdp_enabled():
            return backend
        if backend in _KERNELS and next(_KERNELS[backend][1](operands), None) is None:
            return backend
    for name, against in _KERNELS.values():
        warnings.warn(f"{name} kernel not used because:", stacklevel=2)
        warnings.warn(next(against(operands), "It is not in the priority order."), stacklevel=2)
    raise RuntimeError("No available kernel. Aborting execution.")


def _can_use(against: Callable[[_Operands], Iterator[str]]) -> Callable[[Any, bool], bool]:
    def can_use(params: Any, debug: bool) -> bool:
        operands = _Operands(*(getattr(params, name) for name in _Operands._fields))
        on_cards = all(tensor.is_cuda for tensor in operands[:3])
        reason = next(against(operands), None) if on_cards else "All tensors need to be on cuda device."
        if reason and debug:
            warnings.warn(reason, stacklevel=3)
        return reason is None

    return can_use


def install() -> None:
    vars(torch._C).update(
        _can_use_flash_attention=_can_use(_against_flash),
        _can_use_mem_efficient_attention=_can_use(_against_efficient),
        _can_use_cudnn_attention=_can_use(_against_cudnn),
        _is_flash_attention_available=lambda: True,
    )
