// The integer functions and intrinsics.
#pragma once

#include <stdint.h>

#include "vectors.h"

#define VGPU_ORDER(Result, X, Y)                                           \
  constexpr Result min(X x, Y y) { return (Result)x < (Result)y ? x : y; } \
  constexpr Result max(X x, Y y) { return (Result)x > (Result)y ? x : y; }
#define VGPU_ORDERS(T)                  \
  VGPU_ORDER(T, T, T)                   \
  VGPU_ORDER(unsigned T, unsigned T, T) \
  VGPU_ORDER(unsigned T, T, unsigned T) \
  VGPU_ORDER(unsigned T, unsigned T, unsigned T)
VGPU_ORDERS(int)
VGPU_ORDERS(long)
VGPU_ORDERS(long long)
#undef VGPU_ORDERS
#undef VGPU_ORDER

inline unsigned umin(unsigned x, unsigned y) { return min(x, y); }
inline unsigned umax(unsigned x, unsigned y) { return max(x, y); }
inline long long llmin(long long x, long long y) { return min(x, y); }
inline long long llmax(long long x, long long y) { return max(x, y); }
inline unsigned long long ullmin(unsigned long long x, unsigned long long y) { return min(x, y); }
inline unsigned long long ullmax(unsigned long long x, unsigned long long y) { return max(x, y); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return __int128(x) * y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}
inline int __mul24(int x, int y) { return (int(unsigned(x) << 8) >> 8) * (int(unsigned(y) << 8) >> 8); }
inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
inline int __hadd(int x, int y) { return (int64_t(x) + y) >> 1; }
inline int __rhadd(int x, int y) { return (int64_t(x) + y + 1) >> 1; }
inline unsigned __uhadd(unsigned x, unsigned y) { return (uint64_t(x) + y) >> 1; }
inline unsigned __urhadd(unsigned x, unsigned y) { return (uint64_t(x) + y + 1) >> 1; }
inline unsigned __sad(int x, int y, unsigned z) { return unsigned(max(x, y)) - min(x, y) + z; }
inline unsigned __usad(unsigned x, unsigned y, unsigned z) { return max(x, y) - min(x, y) + z; }

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> min(shift, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline int __dp4a(char4 x, char4 y, int z) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w + z; }
inline unsigned __dp4a(uchar4 x, uchar4 y, unsigned z) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w + z; }
inline int __dp4a(int x, int y, int z) { return __dp4a(__builtin_bit_cast(char4, x), __builtin_bit_cast(char4, y), z); }
inline unsigned __dp4a(unsigned x, unsigned y, unsigned z) {
  return __dp4a(__builtin_bit_cast(uchar4, x), __builtin_bit_cast(uchar4, y), z);
}

// On each byte of a word.
#define VGPU_BYTEWISE(name, Byte, result)                     \
  inline unsigned name(unsigned xs, unsigned ys) {            \
    unsigned results = 0;                                     \
    for (int shift = 0; shift < 32; shift += 8) {             \
      const int x = Byte(xs >> shift), y = Byte(ys >> shift); \
      results |= unsigned(uint8_t(result)) << shift;          \
    }                                                         \
    return results;                                           \
  }
VGPU_BYTEWISE(__vadd4, uint8_t, x + y)
VGPU_BYTEWISE(__vsub4, uint8_t, x - y)
VGPU_BYTEWISE(__vaddss4, int8_t, min(max(x + y, -128), 127))
VGPU_BYTEWISE(__vsubss4, int8_t, min(max(x - y, -128), 127))
VGPU_BYTEWISE(__vmaxu4, uint8_t, max(x, y))
VGPU_BYTEWISE(__vminu4, uint8_t, min(x, y))
VGPU_BYTEWISE(__vcmpeq4, uint8_t, -(x == y))
VGPU_BYTEWISE(__vcmpne4, uint8_t, -(x != y))
#undef VGPU_BYTEWISE
