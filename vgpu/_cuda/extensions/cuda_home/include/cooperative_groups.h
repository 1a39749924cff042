// Cooperative groups: the grid, the block, tiles of up to a warp, and coalesced lanes.
#pragma once

#include "cuda_runtime.h"

#ifdef __CUDACC__
namespace cooperative_groups {

// The block, or some lanes of a warp.
class thread_group {
 public:
  explicit thread_group(unsigned lanes = 0) : lanes_(lanes) {}

  unsigned size() const { return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z; }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const { return lanes_ ? __popc(lanes_ & ((1u << vgpu::lane()) - 1)) : vgpu::thread_rank(); }
  void sync(int line = __builtin_LINE()) const { lanes_ ? __syncwarp(lanes_) : __syncthreads(line); }
  unsigned vgpu_lanes() const { return lanes_; }

 protected:
  unsigned lanes_;
};

struct thread_block : thread_group {
  static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned num_threads() { return size(); }
  static unsigned thread_rank() { return vgpu::thread_rank(); }
  static void sync(int line = __builtin_LINE()) { __syncthreads(line); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static unsigned long long size() { return num_blocks() * thread_block::size(); }
  static unsigned long long num_threads() { return size(); }
  static unsigned long long thread_rank() { return block_rank() * thread_block::size() + vgpu::thread_rank(); }
  static void sync(int line = __builtin_LINE()) { vgpu::sync_grid(line); }
  static dim3 block_index() { return blockIdx; }
  static dim3 group_dim() { return gridDim; }
  static dim3 dim_blocks() { return gridDim; }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned lanes, unsigned rank = 0, unsigned count = 1)
      : thread_group(lanes), meta_rank_(rank), meta_size_(count) {}

  unsigned meta_group_rank() const { return meta_rank_; }
  unsigned meta_group_size() const { return meta_size_; }

  template <class T>
  T shfl(T value, unsigned rank) const {
    unsigned left = lanes_;
    for (rank %= size(); rank; --rank) left &= left - 1;
    return vgpu::shuffle(lanes_, value, __builtin_ctz(left));
  }
  template <class T>
  T shfl_up(T value, unsigned delta) const {
    return shfl(value, thread_rank() - (thread_rank() >= delta ? delta : 0));
  }
  template <class T>
  T shfl_down(T value, unsigned delta) const {
    return shfl(value, thread_rank() + (thread_rank() + delta < size() ? delta : 0));
  }
  int any(int vote) const { return __any_sync(lanes_, vote); }
  int all(int vote) const { return __all_sync(lanes_, vote); }
  unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes_, vote)); }
  template <class T>
  unsigned match_any(T value) const {
    return by_rank(__match_any_sync(lanes_, value));
  }

 private:
  unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0, rank = 0;
    for (unsigned left = lanes_; left; left &= left - 1, ++rank) ranks |= unsigned((lanes & left & -left) != 0) << rank;
    return ranks;
  }

  unsigned meta_rank_, meta_size_;
};

inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  const unsigned lanes = ~0u >> (32 - size) << (vgpu::lane() & -size);
  return coalesced_group(lanes, parent.thread_rank() / size, (parent.size() + size - 1) / size);
}

template <unsigned count, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(count <= 32, "vgpu does not support tiles of more than a warp");

  explicit thread_block_tile(const coalesced_group& group) : coalesced_group(group) {}
  template <class Other>
  thread_block_tile(const thread_block_tile<count, Other>& other) : coalesced_group(other) {}

  static constexpr unsigned size() { return count; }
  static constexpr unsigned num_threads() { return count; }
  template <class T>
  T shfl_xor(T value, unsigned bits) const {
    return vgpu::shuffle(lanes_, value, vgpu::lane_across(bits, count));
  }
};

template <unsigned count>
thread_block_tile<count> tiled_partition(const thread_group& parent) {
  return thread_block_tile<count>(tiled_partition(parent, count));
}

inline grid_group this_grid() { return {}; }
inline thread_block this_thread_block() { return thread_block(); }
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }
inline coalesced_group coalesced_threads(int line = __builtin_LINE()) { return coalesced_group(__activemask(line)); }
inline coalesced_group labeled_partition(const coalesced_group& parent, int label) {
  return coalesced_group(__match_any_sync(parent.vgpu_lanes(), label));
}
inline coalesced_group binary_partition(const coalesced_group& parent, bool side) {
  return labeled_partition(parent, side);
}

template <class Group>
void sync(const Group& group, int line = __builtin_LINE()) {
  group.sync(line);
}

#define VGPU_FUNCTOR(name, result)                  \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };
VGPU_FUNCTOR(plus, a + b)
VGPU_FUNCTOR(less, b < a ? b : a)
VGPU_FUNCTOR(greater, a < b ? b : a)
VGPU_FUNCTOR(bit_and, a& b)
VGPU_FUNCTOR(bit_or, a | b)
VGPU_FUNCTOR(bit_xor, a ^ b)
#undef VGPU_FUNCTOR

template <class T, class Combine>
T reduce(const coalesced_group& group, T value, Combine combine) {
  return vgpu::fold_lanes(group.vgpu_lanes(), value, combine);
}

template <unsigned count, class Parent, class T, class Combine>
T reduce(const thread_block_tile<count, Parent>& tile, T value, Combine combine) {
  for (unsigned bits = count / 2; bits; bits /= 2) value = combine(value, tile.shfl_xor(value, bits));
  return value;
}

template <class T, class Combine = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  for (unsigned delta = 1; delta < group.size(); delta *= 2) {
    const T earlier = group.shfl_up(value, delta);
    if (group.thread_rank() >= delta) value = combine(earlier, value);
  }
  return value;
}

template <class T, class Combine = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const T earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? earlier : T{};
}

// The copy is done at once, each thread taking a share.
template <class T>
void memcpy_async(const thread_group& group, T* target, const T* source, size_t nbytes) {
  const size_t share = (nbytes + 16 * group.size() - 1) / (16 * group.size()) * 16, start = share * group.thread_rank();
  if (start < nbytes) vgpu_memcpy((char*)target + start, (const char*)source + start, min(share, nbytes - start));
}
inline void wait(const thread_group& group, int line = __builtin_LINE()) { group.sync(line); }

}  // namespace cooperative_groups
#endif
