// half and half2.
#pragma once

#include "cuda_runtime.h"
#include "vgpu/rounding.h"

#define VGPU_ONE __half
#define VGPU_TWO __half2
#define VGPU_RAW __half_raw
#define VGPU_RAW2 __half2_raw
#define VGPU_FORMAT vgpu::NarrowFormat<5, 10>
#define VGPU_NAMED(before, after) before##half##after
#ifndef __CUDA_NO_HALF_CONVERSIONS__
#define VGPU_HAS_CONVERSIONS 1
#endif
#ifndef __CUDA_NO_HALF_OPERATORS__
#define VGPU_HAS_OPERATORS 1
#endif
#ifndef __CUDA_NO_HALF2_OPERATORS__
#define VGPU_HAS_PAIR_OPERATORS 1
#endif
#include "vgpu/sixteen_bits.inc"

inline __half2 __half2half2(__half value) { return {value, value}; }

typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;

#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
