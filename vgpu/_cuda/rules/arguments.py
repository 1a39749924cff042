"""Arguments that the CPU's kernel takes and a card's does not."""

import torch

from vgpu._cuda import cards
from vgpu._cuda.call import Call
from vgpu._cuda.dtypes import c_name_of, name_of
from vgpu._cuda.rules import placement
from vgpu._cuda.rules.table import rule
from vgpu.bridge._recipe import When

rule("convolution", "_convolution", when=When.MIXED_FLOATS)(placement.check_convolution_types)


@rule("mm", "addmm", "bmm", "baddbmm", when=When.MIXED_FLOATS)
def _factors(call: Call) -> None:
    """The CPU refuses these in other words, and a Meta kernel not at all."""
    left, right, *_ = (
        tensor.dtype for name, tensor in call.tensors() if name != "self" or "beta" not in call.parameters
    )
    if left == right or "out_dtype" in call.parameters:
        return
    if call.name == "mm":
        found = f"{c_name_of(left)} != {c_name_of(right)}"
        raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got: {found}")
    if call.name == "addmm":
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {name_of(left)} and {name_of(right)}")
    raise RuntimeError(f"expected scalar type {name_of(left)} but found {name_of(right)}")


@rule("native_layer_norm", "native_group_norm", when=When.MIXED_FLOATS)
def _norm_parameters(call: Call) -> None:
    """The CPU takes half-precision input with float32 parameters."""
    for name in ("weight", "bias"):
        if call[name] is not None and call[name].dtype != call["input"].dtype:
            expected, found = name_of(call["input"].dtype), name_of(call[name].dtype)
            raise RuntimeError(f"expected scalar type {expected} but found {found}")


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r", dtypes=[torch.float16, torch.bfloat16, torch.complex32])
def _half_fft(call: Call) -> None:
    source = call["self"]
    if source.dtype not in (torch.float16, torch.bfloat16, torch.complex32):
        return
    if source.dtype == torch.bfloat16 and torch.__version__ < "2.14":
        raise RuntimeError("cuFFT doesn't support tensor of type: BFloat16")
    sizes = [source.size(dim) for dim in call["dim"]]
    if call.name == "_fft_c2r":
        sizes[-1] = call["last_dim_size"]
    if source.dtype != torch.bfloat16 and any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, but got "
            f"a signal size of{sizes}"
        )


@rule("_int_mm", when=When.ALWAYS)
def _int8_product(call: Call) -> None:
    left, right = call["self"], call["mat2"]
    if left.dim() != 2 or right.dim() != 2:
        return
    if left.size(0) <= 16:
        raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {left.size(0)}")
    for name, size in (("self.size(1)", left.size(1)), ("mat2.size(1)", right.size(1))):
        if size == 0 or size % 8:
            raise RuntimeError(f"{name} needs to be greater than 0 and a multiple of 8, but got {size}")


@rule("_scaled_mm", "_scaled_mm_v2", when=When.ALWAYS)
def _float8_product(call: Call) -> None:
    left, right = call["self"], call["mat2"]
    if cards.profile.capability < (8, 9):
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, or ROCm MI300+"
        )
    if left.dim() != 2 or right.dim() != 2:
        return
    if left.size(1) % 16 or right.size(1) % 16:
        raise RuntimeError(f"mat2 shape ({right.size(0)}x{right.size(1)}) must be divisible by 16")
    if left.dtype == right.dtype == torch.float8_e5m2:
        raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
    if left.stride(1) != 1 or right.stride(0) != 1:
        raise RuntimeError("Only multiplication of row-major and column-major matrices is supported by cuBLASLt")


@rule("_scaled_dot_product_flash_attention", "_flash_attention_forward", dtypes=[torch.float32, torch.float64])
def _flash_dtypes(call: Call) -> None:
    if call["query"].dtype in (torch.float32, torch.float64):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


@rule("_scaled_dot_product_efficient_attention", "_efficient_attention_forward", dtypes=[torch.float64])
def _efficient_dtypes(call: Call) -> None:
    if call["query"].dtype == torch.float64:
        raise RuntimeError("cutlassF: no kernel found to launch!")


@rule("sspaddmm", when=When.ALWAYS)
def _sparse_result(call: Call) -> None:
    raise RuntimeError("NYI: CUDA sspaddmm is not implemented")


@rule("median", "nanmedian", when=When.ALWAYS)
def _dimensions(call: Call) -> None:
    if call["self"].dim() > 25 and call.get("dim") is not None:
        raise RuntimeError("CUDA Tensors cannot have more than 25 dimensions")
