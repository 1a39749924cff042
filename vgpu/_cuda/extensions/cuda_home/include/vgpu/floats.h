// The floating-point functions and intrinsics that the C library lacks. The approximate ones are exact here.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "rounding.h"

// The C library declares these names for itself.
#define __expf vgpu_expf
#define __exp10f vgpu_exp10f
#define __logf vgpu_logf
#define __log2f vgpu_log2f
#define __log10f vgpu_log10f
#define __sinf vgpu_sinf
#define __cosf vgpu_cosf
#define __tanf vgpu_tanf
#define __tanhf vgpu_tanhf
#define __powf vgpu_powf
#define __sincosf vgpu_sincosf

inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline float __powf(float x, float y) { return exp2f(y * log2f(x)); }  // as a card does it, so NaN for a negative base
inline void __sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void sincos(float x, float* sine, float* cosine) { __sincosf(x, sine, cosine); }
inline float exp10(float x) { return exp10f(x); }
inline float fdividef(float x, float y) { return x / y; }
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * 0 * y : x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }

#if !__GLIBC_PREREQ(2, 41)
inline double sinpi(double x) { return x = remainder(x, 2), sin(M_PI * (fabs(x) > 0.5 ? copysign(1, x) - x : x)); }
inline double cospi(double x) { return sinpi(0.5 - fabs(remainder(x, 2))); }
inline float sinpif(float x) { return sinpi(double(x)); }
inline float cospif(float x) { return cospi(double(x)); }
#endif
#if !__GLIBC_PREREQ(2, 42)
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(double(x)); }
#endif
inline float sinpi(float x) { return sinpif(x); }
inline float cospi(float x) { return cospif(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline void sincospi(double x, double* sine, double* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }

namespace vgpu {

// The x at which erf(x) is `head` and erfc(x) is `tail`, by Newton's method on whichever is the more exact.
inline double invert_erf(double head, double tail) {
  if (!(tail > 0)) return tail == 0 ? HUGE_VAL : NAN;
  double x = head < 0.5 ? head : sqrt(-log(tail));
  for (int step = 0; step < 8; ++step) {
    const double slope = M_2_SQRTPI * exp(-x * x);
    x += head < 0.5 ? (head - erf(x)) / slope : log(erfc(x) / tail) * erfc(x) / slope;
  }
  return x;
}

}  // namespace vgpu

#define VGPU_UNARY(name, result)                            \
  inline double name(double x) { return result; }           \
  inline float name##f(float x) { return name(double(x)); } \
  inline float name(float x) { return name##f(x); }

VGPU_UNARY(rcbrt, 1 / cbrt(x))
VGPU_UNARY(erfinv, copysign(vgpu::invert_erf(fabs(x), 1 - fabs(x)), x))
VGPU_UNARY(erfcinv, x > 1 ? -vgpu::invert_erf(x - 1, 2 - x) : vgpu::invert_erf(1 - x, x))
VGPU_UNARY(erfcx, x < 100 ? expl((long double)x * x) * erfcl(x)
                          : M_2_SQRTPI / (2 * x) * (1 - (1 - (1.5 - 3.75 / (x * x)) / (x * x)) / (2 * x * x)))
VGPU_UNARY(normcdf, erfc(-x* M_SQRT1_2) / 2)
VGPU_UNARY(normcdfinv, -M_SQRT2* erfcinv(2 * x))
#undef VGPU_UNARY

#define VGPU_NORMS(T, f)                                                       \
  inline T rhypot##f(T x, T y) { return 1 / hypot(double(x), y); }             \
  inline T norm3d##f(T x, T y, T z) { return hypot(hypot(double(x), y), z); }  \
  inline T rnorm3d##f(T x, T y, T z) { return 1 / norm3d(x, y, z); }           \
  inline T norm4d##f(T x, T y, T z, T w) { return hypot(norm3d(x, y, z), w); } \
  inline T rnorm4d##f(T x, T y, T z, T w) { return 1 / norm4d(x, y, z, w); }
VGPU_NORMS(double, )
VGPU_NORMS(float, f)
#undef VGPU_NORMS

#define VGPU_ROUNDED(mode, name, Result, parameters, exact) \
  inline Result name##_##mode parameters { return vgpu::to_float<Result, vgpu::Rounding::mode>(exact); }
#define VGPU_TO_INTEGER(mode, name, Result, T) \
  inline Result name##_##mode(T x) { return vgpu::to_integer<Result, vgpu::Rounding::mode>(x); }

VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __fmul, float, (float x, float y), double(x) * y)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __fdiv, float, (float x, float y), double(x) / y)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __frcp, float, (float x), 1.0 / x)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __fsqrt, float, (float x), sqrt(double(x)))
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __double2float, float, (double x), x)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __int2float, float, (int x), double(x))
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __uint2float, float, (unsigned x), double(x))
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __ll2float, float, (long long x), (long double)x)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __ull2float, float, (unsigned long long x), (long double)x)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __ll2double, double, (long long x), (long double)x)
VGPU_FOR_ROUNDINGS(VGPU_ROUNDED, __ull2double, double, (unsigned long long x), (long double)x)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __float2int, int, float)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __float2uint, unsigned, float)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __float2ll, long long, float)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __float2ull, unsigned long long, float)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __double2int, int, double)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __double2uint, unsigned, double)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __double2ll, long long, double)
VGPU_FOR_ROUNDINGS(VGPU_TO_INTEGER, __double2ull, unsigned long long, double)
#undef VGPU_ROUNDED
#undef VGPU_TO_INTEGER

namespace vgpu {

// A sum is rounded to an odd double first, so that rounding it again gives what rounding the exact one would.
template <Rounding mode>
float rounded_sum(double x, double y) {
  double sum = x + y;
  const double from_y = sum - x, error = (x - (sum - from_y)) + (y - from_y);
  if (error != 0 && isfinite(sum) && !(__builtin_bit_cast(uint64_t, sum) & 1)) sum = nextafter(sum, error * HUGE_VAL);
  return to_float<float, mode>(sum);
}

}  // namespace vgpu

#define VGPU_SUMS(mode, ...)                                                                             \
  inline float __fadd_##mode(float x, float y) { return vgpu::rounded_sum<vgpu::Rounding::mode>(x, y); } \
  inline float __fsub_##mode(float x, float y) { return __fadd_##mode(x, -y); }                          \
  inline float __fmaf_##mode(float x, float y, float z) {                                                \
    return vgpu::rounded_sum<vgpu::Rounding::mode>(double(x) * y, z);                                    \
  }
VGPU_SUMS(rz)
VGPU_SUMS(ru)
VGPU_SUMS(rd)
#undef VGPU_SUMS

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __fmaf_ieee_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline double __int2double_rn(int x) { return x; }
inline double __uint2double_rn(unsigned x) { return x; }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(uint64_t(unsigned(high)) << 32 | unsigned(low));
}

inline float min(float x, float y) { return fminf(x, y); }
inline float max(float x, float y) { return fmaxf(x, y); }
inline double min(double x, double y) { return fmin(x, y); }
inline double max(double x, double y) { return fmax(x, y); }
inline double min(float x, double y) { return fmin(x, y); }
inline double max(float x, double y) { return fmax(x, y); }
inline double min(double x, float y) { return fmin(x, y); }
inline double max(double x, float y) { return fmax(x, y); }
