"""Which fused attention kernel a card would pick, after torch's sdp_utils.cpp."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vgpu import _patching
from vgpu._cards import Card
from vgpu._cuda import cards
from vgpu._cuda.ops.dtypes import HALVES, name_of

_MATH, _FLASH, _EFFICIENT, _CUDNN = range(4)
_DEFAULT_ORDER = [_FLASH, _EFFICIENT, _MATH, _CUDNN]
_CUDNN_FIRST = [_CUDNN, _FLASH, _EFFICIENT, _MATH]

_since_2_14 = torch.__version__ >= "2.14"


def _is_ampere_or_later() -> bool:
    return cards.profile.capability >= (8, 0)


def _is_hopper_or_b200(card: Card) -> bool:
    return card.capability[0] in (9, 10)


@functools.cache
def _is_cudnn_deprioritized() -> bool:
    return os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"


def _usual_order(card: Card) -> list[int]:
    return _CUDNN_FIRST if _is_hopper_or_b200(card) and not _is_cudnn_deprioritized() else _DEFAULT_ORDER


@functools.cache
def _set_order_once() -> list[int]:
    """As in torch, a process's first choice does so even inside `sdpa_kernel`, which later puts the old one back."""
    order = _usual_order(cards.machine.profile)
    if order != _DEFAULT_ORDER:
        torch._C._set_sdp_priority_order(order)
    return order


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


# Each of these returns the first reason why a kernel cannot be used, if there is one. They run at every call of
# attention, so they ask a tensor for as little as they can.


@functools.cache
def _wrong_dtype(dtypes: tuple[torch.dtype, ...], found: torch.dtype) -> str:
    names = ", ".join(map(name_of, dtypes))
    return f"Expected query, key and value to all be of dtype: {{{names}}}. Got {found}."


def _shared(p: _Operands, dtypes: tuple[torch.dtype, ...], groups_heads: bool, any_stride: bool) -> str | None:
    query, key, value, mask = p[:4]
    if not query.ndim == key.ndim == value.ndim == 4:
        return (
            f"All fused kernels requires query, key and value to be 4 dimensional, but got Query dim: {query.ndim}, "
            f"Key dim: {key.ndim}, Value dim: {value.ndim} instead."
        )
    if (dtype := query.dtype) not in dtypes or not dtype == key.dtype == value.dtype:
        return _wrong_dtype(dtypes, dtype)
    if query.is_nested or key.is_nested or value.is_nested:
        is_jagged = torch.strided not in (query.layout, key.layout, value.layout)
        return None if is_jagged else "vgpu's fused kernels take nested tensors of the jagged layout only."
    batches, heads, length, width = query.shape
    key_batches, key_heads, key_length, _ = key.shape
    value_batches, value_heads, _, _ = value.shape
    if not batches == key_batches == value_batches:
        return "For dense inputs, both fused kernels require query, key and value to have the same batch_size."
    may_share_heads = (p.enable_gqa and groups_heads) or (_since_2_14 and key_heads == 1 and heads > 0)
    if key_heads != value_heads or (heads != key_heads and not may_share_heads):
        return "For dense input, both fused kernels require query, key and value to have the same num_heads."
    if key_heads and heads % key_heads:
        return "The number of heads in key/value must divide number of heads in query."
    if length == 0 or key_length == 0:
        return "All fused kernels do not support zero seq_len_q or seq_len_kv."
    has_dense_rows = query.stride()[3] == key.stride()[3] == value.stride()[3] == 1 or (any_stride and width == 1)
    if not has_dense_rows or (mask is not None and mask.ndim and mask.stride()[-1] != 1):
        return "All fused kernels require the last dimension of the input to have stride 1."
    return None


def _needs_gradients(p: _Operands) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in p[:3])


def _too_old(name: str) -> str:
    return (
        f"{name} only supports gpu architectures in the range [sm80, sm121]. Attempting to run on a sm "
        f"{cards.profile.capability[0]}.{cards.profile.capability[1]} gpu."
    )


def _against_flash(p: _Operands) -> str | None:
    if not torch._C._get_flash_sdp_enabled():
        return "Flash attention has been runtime disabled."
    if p.attn_mask is not None:
        return "Flash Attention does not support non-null attn_mask."
    if not _is_ampere_or_later():
        return _too_old("Flash attention")
    if reason := _shared(p, HALVES, groups_heads=True, any_stride=True):
        return reason
    width = p.query.shape[3]
    if not width == p.key.shape[3] == p.value.shape[3] or width > 256:
        return "Flash attention requires q,k,v to have the same last dimension and to be less than or equal to 256."
    is_too_wide = cards.profile.capability in ((8, 6), (8, 9), (12, 0)) and (
        192 < width <= 224 or (width > 224 and p.dropout)
    )
    if is_too_wide and _needs_gradients(p):
        return "Flash attention currently doesn't support training with head_dim above 192 on this architecture."
    if p.is_causal and not p.query.is_nested and p.query.shape[2] != p.key.shape[2]:
        return "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k."
    return None


def _against_efficient(p: _Operands) -> str | None:
    if not torch._C._get_mem_efficient_sdp_enabled():
        return "Memory Efficient attention has been runtime disabled."
    if reason := _shared(
        p,
        (torch.float32, *HALVES) if _is_ampere_or_later() else (torch.float32, torch.float16),
        groups_heads=_since_2_14,
        any_stride=False,
    ):
        return reason
    step = 8 if p.query.dtype in HALVES else 4 if _is_ampere_or_later() else 1
    width, value_width = p.query.shape[3], p.value.shape[3]
    if width != p.key.shape[3] or width == 0 or value_width == 0 or width % step or value_width % step:
        return f"Mem efficient attention requires last dimension of inputs to be divisible by {step}."
    checks_offsets = _since_2_14 and _is_ampere_or_later() and not p.query.is_nested
    if checks_offsets and any(tensor.storage_offset() % step for tensor in p[:3]):
        return (
            "Mem efficient attention on sm80 or newer requires q, k, and v storage offsets * element_size to be "
            "aligned to 16 bytes."
        )
    return None


def _against_cudnn(p: _Operands) -> str | None:
    if not torch._C._get_cudnn_sdp_enabled():
        return "cuDNN attention has been runtime disabled."
    if not _is_ampere_or_later():
        return _too_old("cuDNN MHA")
    if p.query.is_nested or p.key.is_nested or p.value.is_nested:
        return "Experimental cuDNN SDPA nested tensor support is not enabled."
    if reason := _shared(p, HALVES, groups_heads=True, any_stride=True):
        return reason
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return "cuDNN SDPA is not deterministic."
    if _since_2_14 and p.dropout * 16 % 1:
        return "cuDNN dropout probability resolution is limited to 1/16."
    widths, limit = (p.query.shape[3], p.value.shape[3]), 256 if _is_hopper_or_b200(cards.profile) else 128
    if any(width > limit or width % 8 for width in (*widths, p.key.shape[3])):
        return f"head_dim should be no more than {limit} and a multiple of 8"
    if _since_2_14 and max(widths) > 128 and widths not in ((192, 128), (256, 256)) and _needs_gradients(p):
        return "cuDNN SDPA on SM 9.0/10.x does not support backward with these head dimensions."
    if _since_2_14 and max(p.query.shape[:2]) > 65535:
        return "cuDNN SDPA does not support batch size or num_heads greater than 65535."
    if _since_2_14 and p.query.shape[2] == 1 and cards.profile.capability[0] == 10:
        return "cuDNN SDPA decode is disabled on SM 10.0 for cuDNN versions 9.19-9.25.0 (except 9.24.1)"
    if p.key.shape[2] == 1:
        return "cudnn SDPA does not support key/value sequence length 1."
    if p.dropout and p.query.shape[2] == 1:
        return "cudnn SDPA does not support query sequence length 1 with dropout."
    if p.attn_mask is not None and (p.attn_mask.requires_grad or p.attn_mask.ndim not in (2, 4)):
        return "cuDNN SDPA takes a 2d or 4d attn_mask that needs no gradient."
    return None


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
    return _choose(operands, _set_order_once())


@cards.compared("attention")
def _choose(operands: _Operands, usual_here: list[int]) -> int:
    order = torch._C._get_sdp_priority_order()
    if order[:4] == usual_here:  # the same, unless `vgpu fit` is asking about another card
        order = _usual_order(cards.profile)
    for backend in order:
        if backend == _MATH and torch._C._get_math_sdp_enabled():
            return backend
        if backend in _KERNELS and _KERNELS[backend][1](operands) is None:
            return backend
    for name, against in _KERNELS.values():
        warnings.warn(f"{name} kernel not used because:", stacklevel=2)
        warnings.warn(against(operands) or "It is not in the priority order.", stacklevel=2)
    raise RuntimeError("No available kernel. Aborting execution.")


def _can_use(against: Callable[[_Operands], str | None]) -> Callable[[Any, bool], bool]:
    @cards.compared("attention")
    def can_use(params: Any, debug: bool) -> bool:
        operands = _Operands(*(getattr(params, name) for name in _Operands._fields))
        on_cards = all(tensor.is_cuda for tensor in operands[:3])
        reason = against(operands) if on_cards else "All tensors need to be on cuda device."
        if reason and debug:
            warnings.warn(reason, stacklevel=3)
        return reason is None

    return can_use


def install() -> None:
    answers = {
        "_can_use_flash_attention": _can_use(_against_flash),
        "_can_use_mem_efficient_attention": _can_use(_against_efficient),
        "_can_use_cudnn_attention": _can_use(_against_cudnn),
        "_is_flash_attention_available": lambda: True,
    }
    for name, function in answers.items():
        _patching.replace(torch._C, name, function, "the virtual card answers which attention kernels it has")
