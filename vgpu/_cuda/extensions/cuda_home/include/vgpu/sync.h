// Barriers, fences, and what the lanes of a warp do together.
#pragma once

#include <type_traits>

#include "abi.h"

constexpr int warpSize = 32;

inline void __syncthreads(int line = __builtin_LINE()) { vgpu::sync_block(line, false); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return vgpu::sync_block(line, vote).yes; }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return vgpu::sync_block(line, vote).yes > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return vgpu::sync_block(line, !vote).yes == 0; }

inline void __threadfence() { vgpu::fence(); }
inline void __threadfence_block() { vgpu::fence(); }
inline void __threadfence_system() { vgpu::fence(); }
inline void __nanosleep(unsigned) { vgpu::spin(); }
[[noreturn]] inline void __trap() { vgpu::trap(); }
[[noreturn]] inline void __brkpt() { vgpu::trap(); }
inline long long clock64() { return vgpu::nanoseconds(); }

namespace vgpu {

inline unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
inline int lane() { return thread_rank() % warpSize; }

template <size_t nbytes>
using Bits =
    std::conditional_t<nbytes == 8, uint64_t,
                       std::conditional_t<nbytes == 4, uint32_t, std::conditional_t<nbytes == 2, uint16_t, uint8_t>>>;

template <class T>
T shuffle(unsigned mask, T value, int source) {
  if constexpr (sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8) {
    using Word = Bits<sizeof(T)>;
    return __builtin_bit_cast(T, Word(sync_warp(WarpOp::shuffle, mask, __builtin_bit_cast(Word, value), source)));
  } else {  // only cub and cooperative groups take such types
    for (size_t done = 0; done < sizeof(T); done += 8) {
      const size_t nbytes = sizeof(T) - done < 8 ? sizeof(T) - done : 8;
      uint64_t word = 0;
      __builtin_memcpy(&word, (char*)&value + done, nbytes);
      word = sync_warp(WarpOp::shuffle, mask, word, source);
      __builtin_memcpy((char*)&value + done, &word, nbytes);
    }
    return value;
  }
}

// The lane that each kind of shuffle reads, in segments of `width` lanes.
inline int lane_at(int index, int width) { return (lane() & -width) | (index & (width - 1)); }
inline int lane_above(unsigned delta, int width) {
  return (lane() & (width - 1)) >= int(delta % 32) ? lane() - delta % 32 : lane();
}
inline int lane_below(unsigned delta, int width) {
  return (lane() & (width - 1)) + int(delta % 32) < width ? lane() + delta % 32 : lane();
}
inline int lane_across(int bits, int width) {
  return (lane() ^ (bits & 31)) <= (lane() | (width - 1)) ? lane() ^ (bits & 31) : lane();
}

// In the order of the lanes, up to and with `last`.
template <class T, class Combine>
T fold_lanes(unsigned mask, T value, Combine combine, int last = 31) {
  mask = sync_warp(WarpOp::ballot, mask, 1, 0);  // without those that have exited
  T total = shuffle(mask, value, __builtin_ctz(mask));
  for (unsigned left = mask & (mask - 1); left; left &= left - 1) {
    const T next = shuffle(mask, value, __builtin_ctz(left));
    if (__builtin_ctz(left) <= last) total = combine(total, next);
  }
  return total;
}

}  // namespace vgpu

inline void __syncwarp(unsigned mask = ~0u) { vgpu::sync_warp(vgpu::WarpOp::sync, mask, 0, 0); }
inline unsigned __activemask(int line = __builtin_LINE()) { return vgpu::active_lanes(line); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return vgpu::sync_warp(vgpu::WarpOp::ballot, mask, vote != 0, 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) { return __all_sync(mask, vote) | !__any_sync(mask, vote); }

#define VGPU_SHUFFLES(T)                                                              \
  inline T __shfl_sync(unsigned mask, T value, int index, int width = 32) {           \
    return vgpu::shuffle(mask, value, vgpu::lane_at(index, width));                   \
  }                                                                                   \
  inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {   \
    return vgpu::shuffle(mask, value, vgpu::lane_above(delta, width));                \
  }                                                                                   \
  inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) { \
    return vgpu::shuffle(mask, value, vgpu::lane_below(delta, width));                \
  }                                                                                   \
  inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {        \
    return vgpu::shuffle(mask, value, vgpu::lane_across(bits, width));                \
  }

#define VGPU_LANE_OPS(T)                                                                                    \
  VGPU_SHUFFLES(T)                                                                                          \
  inline unsigned __match_any_sync(unsigned mask, T value) {                                                \
    return vgpu::sync_warp(vgpu::WarpOp::match, mask, __builtin_bit_cast(vgpu::Bits<sizeof(T)>, value), 0); \
  }                                                                                                         \
  inline unsigned __match_all_sync(unsigned mask, T value, int* all_match) {                                \
    const unsigned alike = __match_any_sync(mask, value);                                                   \
    return (*all_match = alike == __ballot_sync(mask, 1)) ? mask : 0;                                       \
  }

VGPU_LANE_OPS(int)
VGPU_LANE_OPS(unsigned)
VGPU_LANE_OPS(long)
VGPU_LANE_OPS(unsigned long)
VGPU_LANE_OPS(long long)
VGPU_LANE_OPS(unsigned long long)
VGPU_LANE_OPS(float)
VGPU_LANE_OPS(double)
#undef VGPU_LANE_OPS

#if __CUDA_ARCH__ >= 800
#define VGPU_REDUCTION(name, T, result)                                    \
  inline T __reduce_##name##_sync(unsigned mask, T value) {                \
    return vgpu::fold_lanes(mask, value, [](T a, T b) { return result; }); \
  }
VGPU_REDUCTION(add, int, a + b)
VGPU_REDUCTION(add, unsigned, a + b)
VGPU_REDUCTION(min, int, a < b ? a : b)
VGPU_REDUCTION(min, unsigned, a < b ? a : b)
VGPU_REDUCTION(max, int, a < b ? b : a)
VGPU_REDUCTION(max, unsigned, a < b ? b : a)
VGPU_REDUCTION(and, unsigned, a& b)
VGPU_REDUCTION(or, unsigned, a | b)
VGPU_REDUCTION(xor, unsigned, a ^ b)
#undef VGPU_REDUCTION
#endif
