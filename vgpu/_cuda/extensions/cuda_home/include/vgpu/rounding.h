// Rounding to integers and to narrow floats, in each of the four directions.
#pragma once

#include <stdint.h>

#include <cmath>
#include <limits>

namespace vgpu {

// Named as the intrinsics' suffixes: to the nearest even, toward zero, up and down.
enum class Rounding { rn, rz, ru, rd };

// As on a card, it saturates. NaN gives 0, or the top bit of a result of 64 bits.
template <class Integer, Rounding mode>
Integer to_integer(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (value != value) return sizeof(Integer) == 8 ? Integer(uint64_t{1} << 63) : 0;
  value = mode == Rounding::rn   ? std::nearbyint(value)
          : mode == Rounding::rz ? std::trunc(value)
          : mode == Rounding::ru ? std::ceil(value)
                                 : std::floor(value);
  return value <= double(Limits::min())   ? Limits::min()
         : value >= double(Limits::max()) ? Limits::max()
                                          : Integer(value);
}

// `exact` must hold the value with no error, or with one too small to cross a float.
template <class Float, Rounding mode, class Wider>
Float to_float(Wider exact) {
  const Float nearest = Float(exact), infinity = std::numeric_limits<Float>::infinity();
  const bool down = mode == Rounding::rd || (mode == Rounding::rz && exact > 0);
  if (mode == Rounding::rn || (down ? !(nearest > exact) : !(nearest < exact))) return nearest;
  return std::nextafter(nearest, down ? -infinity : infinity);
}

// A binary float with a sign and these fields. Without infinities, as in float8 e4m3, the top exponent holds numbers.
template <int exponent_bits, int mantissa_bits, bool has_infinity = true>
struct NarrowFormat {
  static constexpr int kBias = (1 << (exponent_bits - 1)) - 1;
  static constexpr unsigned kSign = 1u << (exponent_bits + mantissa_bits), kNan = kSign - 1;
  static constexpr unsigned kOverflow = has_infinity ? kSign - (1u << mantissa_bits) : kNan;

  // Inlining it would make a file of many kernels much slower to compile.
  __attribute__((noinline, const)) static unsigned encode(double value, Rounding mode = Rounding::rn,
                                                          bool saturates = false) {
    if (value != value) return kNan;
    const uint64_t bits = __builtin_bit_cast(uint64_t, value);
    const unsigned sign = bits >> 63 ? kSign : 0;
    const int biased = bits >> 52 & 2047, exponent = biased - 1023 + kBias;
    if (biased == 2047) return sign | (kOverflow - saturates);
    const uint64_t significand = (bits & ((uint64_t{1} << 52) - 1)) | uint64_t(biased != 0) << 52;
    const int wanted = 52 - mantissa_bits + (exponent < 1 ? 1 - exponent : 0), shift = wanted < 62 ? wanted : 62;
    const uint64_t rest = significand & ((uint64_t{1} << shift) - 1), half = uint64_t{1} << (shift - 1);
    uint64_t result = (significand >> shift) + (exponent < 1 ? 0 : uint64_t(exponent - 1) << mantissa_bits);
    const bool is_away = mode == (sign ? Rounding::rd : Rounding::ru);
    result += mode == Rounding::rn ? rest + (result & 1) > half : is_away && rest;
    if (result >= kOverflow) result = kOverflow - (saturates || !(mode == Rounding::rn || is_away));
    return sign | result;
  }

  static float decode(unsigned bits) {
    constexpr int shift = 23 - mantissa_bits;
    if constexpr (exponent_bits == 8) return __builtin_bit_cast(float, bits << shift);
    constexpr float scale = __builtin_bit_cast(float, uint32_t(254 - kBias) << 23);
    const unsigned magnitude = bits & kNan;
    const float value = magnitude < kOverflow                    ? __builtin_bit_cast(float, magnitude << shift) * scale
                        : magnitude == kOverflow && has_infinity ? HUGE_VALF
                                                                 : NAN;
    return bits & kSign ? -value : value;
  }
};

}  // namespace vgpu

#define VGPU_FOR_ROUNDINGS(define, ...) \
  define(rn, __VA_ARGS__) define(rz, __VA_ARGS__) define(ru, __VA_ARGS__) define(rd, __VA_ARGS__)
