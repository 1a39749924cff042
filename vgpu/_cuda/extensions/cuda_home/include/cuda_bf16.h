// bfloat16 and its pair.
#pragma once

#include "cuda_fp16.h"
#include "vgpu/rounding.h"

#define VGPU_ONE __nv_bfloat16
#define VGPU_TWO __nv_bfloat162
#define VGPU_RAW __nv_bfloat16_raw
#define VGPU_RAW2 __nv_bfloat162_raw
#define VGPU_FORMAT vgpu::NarrowFormat<8, 7>
#define VGPU_NAMED(before, after) before##bfloat16##after
#ifndef __CUDA_NO_BFLOAT16_CONVERSIONS__
#define VGPU_HAS_CONVERSIONS 1
#endif
#ifndef __CUDA_NO_BFLOAT16_OPERATORS__
#define VGPU_HAS_OPERATORS 1
#endif
#ifndef __CUDA_NO_BFLOAT162_OPERATORS__
#define VGPU_HAS_PAIR_OPERATORS 1
#endif
#include "vgpu/sixteen_bits.inc"

inline __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 value) { return {value, value}; }

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
