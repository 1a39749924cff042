// Which accesses of a block's threads are known to come before which.
#pragma once

#include <algorithm>
#include <cstdint>

namespace vgpu {

constexpr int kWarp = 32, kMostThreads = 1024;

// An access's time, manner and thread, in that order of bits. A later time is a larger stamp.
using Stamp = uint64_t;
constexpr Stamp kAtomic = 1 << 10, kVolatile = 1 << 11, kTick = 1 << 12;

inline int thread_of(Stamp stamp) { return stamp % kMostThreads; }

// Time passes at each barrier of a block or a warp. It never goes back, so nothing is cleared between blocks.
class Order {
 public:
  Stamp now = kTick, block_start = 0, last_barrier = 0;

  void begin_block() { block_start = last_barrier = now += kTick; }
  void pass_barrier() { last_barrier = now += kTick; }

  void pass_warp_barrier(int warp, unsigned lanes, bool is_whole) {
    now += kTick;
    if (is_whole) return void(whole_warps_[warp] = now);
    Stamp known[kWarp] = {};
    for (unsigned left = lanes; left; left &= left - 1) {
      const Stamp* own = lanes_[warp * kWarp + __builtin_ctz(left)];
      for (int lane = 0; lane < kWarp; ++lane) known[lane] = lanes >> lane & 1 ? now : std::max(known[lane], own[lane]);
    }
    for (unsigned left = lanes; left; left &= left - 1)
      std::copy_n(known, kWarp, lanes_[warp * kWarp + __builtin_ctz(left)]);
  }

  // Whether that access comes before whatever the thread does now.
  bool precedes(Stamp earlier, int thread) const {
    const int other = thread_of(earlier);
    if (earlier < last_barrier || other == thread) return true;
    return other / kWarp == thread / kWarp &&
           (earlier < whole_warps_[thread / kWarp] || earlier < lanes_[thread][other % kWarp]);
  }

 private:
  Stamp whole_warps_[kMostThreads / kWarp] = {};
  Stamp lanes_[kMostThreads][kWarp] = {};  // when each thread last heard of each lane of its warp
};

}  // namespace vgpu
