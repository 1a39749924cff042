// The two 8-bit floats, as single values.
#pragma once

#include "cuda_bf16.h"

typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double value, __nv_saturation_t saturation,
                                                 __nv_fp8_interpretation_t format) {
  const auto encode = format == __NV_E4M3 ? vgpu::NarrowFormat<4, 3, false>::encode : vgpu::NarrowFormat<5, 2>::encode;
  return encode(value, vgpu::Rounding::rn, saturation == __NV_SATFINITE);
}

inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float value, __nv_saturation_t saturation,
                                                __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(value, saturation, format);
}

inline __nv_fp8_storage_t __nv_cvt_halfraw_to_fp8(__half_raw value, __nv_saturation_t saturation,
                                                  __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(__half2float(value), saturation, format);
}

inline __nv_fp8_storage_t __nv_cvt_bfloat16raw_to_fp8(__nv_bfloat16_raw value, __nv_saturation_t saturation,
                                                      __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(__bfloat162float(value), saturation, format);
}

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t format) {
  return __float2half(format == __NV_E4M3 ? vgpu::NarrowFormat<4, 3, false>::decode(bits)
                                          : vgpu::NarrowFormat<5, 2>::decode(bits));
}

inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t bits, __nv_fp8_interpretation_t format) {
  return {__nv_cvt_fp8_to_halfraw(bits, format).x, __nv_cvt_fp8_to_halfraw(bits >> 8, format).x};
}

inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t saturation,
                                                     __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(pair.x, saturation, format) | __nv_cvt_float_to_fp8(pair.y, saturation, format) << 8;
}

#define VGPU_FP8(name, format)                                                                  \
  struct name {                                                                                 \
    __nv_fp8_storage_t __x;                                                                     \
    name() = default;                                                                           \
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>             \
    explicit name(Number value) : __x(__nv_cvt_double_to_fp8(value, __NV_SATFINITE, format)) {} \
    explicit name(__half value) : name(__half2float(value)) {}                                  \
    explicit name(__nv_bfloat16 value) : name(__bfloat162float(value)) {}                       \
    explicit operator __half() const { return __nv_cvt_fp8_to_halfraw(__x, format); }           \
    explicit operator float() const { return __half2float(operator __half()); }                 \
    explicit operator double() const { return operator float(); }                               \
    explicit operator __nv_bfloat16() const { return __float2bfloat16(operator float()); }      \
  };
VGPU_FP8(__nv_fp8_e4m3, __NV_E4M3)
VGPU_FP8(__nv_fp8_e5m2, __NV_E5M2)
#undef VGPU_FP8
