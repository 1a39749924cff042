"""Arguments that the CPU's kernel takes and a card's does not."""

import torch

from vgpu._cuda import cards
from vgpu._cuda.ops.dtypes import name_of
from vgpu._cuda.ops.op_call import OpCall
from vgpu._cuda.rules import placement
from vgpu._cuda.rules.registry import rule
from vgpu.bridge._recipe import When

rule("convolution", "_convolution", when=When.MIXED_FLOATS)(placement.check_convolution_types)


@rule("native_layer_norm", "native_group_norm", when=When.MIXED_FLOATS)
def _norm_parameters(call: OpCall) -> None:
    """The CPU takes half-precision input with float32 parameters."""
    for name in ("weight", "bias"):
        if call[name] is not None and call[name].dtype != call["input"].dtype:
            expected, found = name_of(call["input"].dtype), name_of(call[name].dtype)
            raise RuntimeError(f"expected scalar type {expected} but found {found}")


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r", dtypes=[torch.float16, torch.bfloat16, torch.complex32])
def _half_fft(call: OpCall) -> None:
    source = call["self"]
    if source.dtype not in (torch.float16, torch.bfloat16, torch.complex32):
        return
    if source.dtype == torch.bfloat16 and torch.__version__ < "2.14":
        raise RuntimeError("cuFFT doesn't support tensor of type: BFloat16")
    if source.dtype == torch.bfloat16 and (capability := cards.profile.capability) < (8, 0):
        raise RuntimeError(
            "cuFFT doesn't support bfloat16 with compute capability less than SM_80, but the device containing input "
            "bfloat16 tensor only has SM_{}{}".format(*capability)
        )
    sizes = [source.size(dim) for dim in call["dim"]]
    if call.name == "_fft_c2r":
        sizes[-1] = call["last_dim_size"]
    if source.dtype != torch.bfloat16 and any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, but got "
            f"a signal size of{sizes}"
        )


@rule("sspaddmm", when=When.ALWAYS)
def _sparse_result(call: OpCall) -> None:
    raise RuntimeError("NYI: CUDA sspaddmm is not implemented")
