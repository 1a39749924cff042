// cub's primitives for a warp and a block. The choice of algorithm changes nothing here.
#pragma once

#include "../cuda_runtime.h"

#define CUB_VERSION 200800

namespace cub {

#define VGPU_FUNCTOR(name, result)                  \
  struct name {                                     \
    template <class A, class B>                     \
    auto operator()(const A& a, const B& b) const { \
      return result;                                \
    }                                               \
  };
VGPU_FUNCTOR(Sum, a + b)
VGPU_FUNCTOR(Max, a < b ? b : a)
VGPU_FUNCTOR(Min, b < a ? b : a)
VGPU_FUNCTOR(ArgMax, b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a)
VGPU_FUNCTOR(ArgMin, b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a)
#undef VGPU_FUNCTOR

struct NullType {};

template <class Key, class Value>
struct KeyValuePair {
  Key key;
  Value value;
  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};

enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};
enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

#ifdef __CUDACC__

namespace detail {

template <int width>
unsigned segment_lanes() {
  return ~0u >> (32 - width) << (vgpu::lane() / width * width);
}

// Over the first `count` lanes of each segment. The result is in the segment's first lane.
template <int width, class T, class Combine>
T reduce_segment(T value, Combine combine, int count) {
  for (int delta = 1; delta < width; delta *= 2) {
    const T later = vgpu::shuffle(segment_lanes<width>(), value, (vgpu::lane() + delta) % 32);
    if (vgpu::lane() % width + delta < min(count, width)) value = combine(value, later);
  }
  return value;
}

template <int width, class T, class Combine>
T scan_segment(T value, Combine combine) {
  for (int delta = 1; delta < width; delta *= 2) {
    const T earlier = vgpu::shuffle(segment_lanes<width>(), value, (vgpu::lane() - delta) & 31);
    if (vgpu::lane() % width >= delta) value = combine(earlier, value);
  }
  return value;
}

// One value for each warp, with no constructor, so that it can be a member of a union.
template <class T, int threads>
struct WarpTotals {
  static constexpr int kCount = (threads + 31) / 32;
  alignas(16) char bytes[kCount * sizeof(T)];
  T& operator[](int warp) { return reinterpret_cast<T*>(bytes)[warp]; }
};

// Unused, but kernels lay out their shared memory by its size.
template <size_t nbytes>
struct Tile {
  alignas(16) char bytes[nbytes];
};

template <class Storage>
Storage& private_storage() {
  static const vgpu::SharedVariable variable{"cub's storage", sizeof(Storage)};
  return *static_cast<Storage*>(vgpu::static_shared(variable));
}

// Where an item of this thread is in the block's tile.
template <int threads, int items, bool is_striped>
int position(int item) {
  return is_striped ? item * threads + vgpu::thread_rank() : vgpu::thread_rank() * items + item;
}

}  // namespace detail

template <class T, int width = 32>
struct WarpReduce {
  struct TempStorage {};
  explicit WarpReduce(TempStorage&) {}

  template <class Combine>
  T Reduce(T value, Combine combine, int count = width) {
    return detail::reduce_segment<width>(value, combine, count);
  }
  T Sum(T value, int count = width) { return Reduce(value, cub::Sum(), count); }
};

template <class T, int width = 32>
struct WarpScan {
  struct TempStorage {};
  explicit WarpScan(TempStorage&) {}

  template <class Combine>
  void InclusiveScan(T value, T& result, Combine combine) {
    result = detail::scan_segment<width>(value, combine);
  }
  template <class Combine>
  void ExclusiveScan(T value, T& result, T initial, Combine combine) {
    InclusiveScan(value, value, combine);
    value = vgpu::shuffle(detail::segment_lanes<width>(), value, (vgpu::lane() - 1) & 31);
    result = vgpu::lane() % width ? T(combine(initial, value)) : initial;
  }
  T Broadcast(T value, unsigned lane) {
    return vgpu::shuffle(detail::segment_lanes<width>(), value, vgpu::lane() / width * width + lane);
  }
  void InclusiveSum(T value, T& result) { InclusiveScan(value, result, Sum()); }
  void ExclusiveSum(T value, T& result) { ExclusiveScan(value, result, T{}, Sum()); }
  void InclusiveSum(T value, T& result, T& total) { InclusiveSum(value, result), total = Broadcast(result, width - 1); }
  void ExclusiveSum(T value, T& result, T& total) {
    ExclusiveSum(value, result), total = Broadcast(result + value, width - 1);
  }
};

// As in cub, only the first thread has the result.
template <class T, int x, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int y = 1, int z = 1>
class BlockReduce {
 public:
  using TempStorage = detail::WarpTotals<T, x * y * z>;
  explicit BlockReduce(TempStorage& storage = detail::private_storage<TempStorage>()) : totals_(storage) {}

  template <class Combine>
  T Reduce(T value, Combine combine, int count = x * y * z) {
    const int rank = vgpu::thread_rank();
    count = min(count, x * y * z);
    value = detail::reduce_segment<32>(value, combine, count - rank / 32 * 32);
    if (rank % 32 == 0) totals_[rank / 32] = value;
    __syncthreads();
    for (int warp = 1; rank == 0 && warp * 32 < count; ++warp) value = combine(value, totals_[warp]);
    return value;
  }
  template <int items, class Combine>
  T Reduce(T (&values)[items], Combine combine) {
    T value = values[0];
    for (int i = 1; i < items; ++i) value = combine(value, values[i]);
    return Reduce(value, combine);
  }
  T Sum(T value, int count = x * y * z) { return Reduce(value, cub::Sum(), count); }
  template <int items>
  T Sum(T (&values)[items]) {
    return Reduce(values, cub::Sum());
  }

 private:
  TempStorage& totals_;
};

template <class T, int x, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int y = 1, int z = 1>
class BlockScan {
  static constexpr int kThreads = x * y * z;

 public:
  struct TempStorage {
    detail::WarpTotals<T, kThreads> totals;
    detail::WarpTotals<T, 1> prefix;
  };
  explicit BlockScan(TempStorage& storage = detail::private_storage<TempStorage>()) : storage_(storage) {}

  // Each takes a value or an array of them. `last`, if given, gets the block's total, or else is the callback that
  // turns that total into a prefix.
  template <class Items, class Combine, class... Last>
  void InclusiveScan(const Items& values, Items& results, Combine combine, Last&... last) {
    scan<true>(values, results, nullptr, combine, last...);
  }
  template <class Items, class Combine, class... Last, class = std::enable_if_t<std::is_invocable_v<Combine, T, T>>>
  void ExclusiveScan(const Items& values, Items& results, T initial, Combine combine, Last&... last) {
    scan<false>(values, results, &initial, combine, last...);
  }
  template <class Items, class Combine, class Prefix, class = std::enable_if_t<std::is_invocable_v<Combine, T, T>>>
  void ExclusiveScan(const Items& values, Items& results, Combine combine, Prefix& prefix) {
    scan<false>(values, results, nullptr, combine, prefix);
  }
  template <class... Last>
  void InclusiveSum(T value, T& result, Last&... last) {
    InclusiveScan(value, result, Sum(), last...);
  }
  template <class... Last>
  void ExclusiveSum(T value, T& result, Last&... last) {
    ExclusiveScan(value, result, T{}, Sum(), last...);
  }
  template <int items, class... Last>
  void InclusiveSum(T (&values)[items], T (&results)[items], Last&... last) {
    InclusiveScan(values, results, Sum(), last...);
  }
  template <int items, class... Last>
  void ExclusiveSum(T (&values)[items], T (&results)[items], Last&... last) {
    ExclusiveScan(values, results, T{}, Sum(), last...);
  }

 private:
  template <bool is_inclusive, class Items, class Combine, class... Last>
  void scan(const Items& all_values, Items& all_results, const T* initial, Combine combine, Last&... last) {
    constexpr int items = std::is_array_v<Items> ? std::extent_v<Items> : 1;
    const T* values = reinterpret_cast<const T*>(&all_values);
    const int rank = vgpu::thread_rank();
    T own = values[0];
    for (int i = 1; i < items; ++i) own = combine(own, values[i]);
    own = detail::scan_segment<32>(own, combine);
    if (rank % 32 == 31 || rank == kThreads - 1) storage_.totals[rank / 32] = own;
    const T earlier_lanes = vgpu::shuffle(~0u, own, (rank - 1) & 31);
    __syncthreads();

    T total = storage_.totals[0], running = total;
    for (int warp = 1; warp * 32 < kThreads; ++warp) total = combine(total, storage_.totals[warp]);
    bool has_running = false;
    const auto add = [&](const T& next) {
      running = has_running ? T(combine(running, next)) : next, has_running = true;
    };
    if (initial) add(*initial);
    (use_total(total, last, add), ...);
    for (int warp = 0; warp < rank / 32; ++warp) add(storage_.totals[warp]);
    if (rank % 32) add(earlier_lanes);
    for (int i = 0; i < items; ++i) {
      const T before = running;
      add(values[i]);
      reinterpret_cast<T*>(&all_results)[i] = is_inclusive ? running : before;
    }
  }

  template <class Last, class Add>
  void use_total(const T& total, Last& last, Add add) {
    if constexpr (std::is_same_v<Last, T>) {
      last = total;
    } else {
      if (vgpu::thread_rank() < 32) {
        const T prefix = last(total);
        if (vgpu::thread_rank() == 0) storage_.prefix[0] = prefix;
      }
      __syncthreads();
      add(storage_.prefix[0]);
    }
  }

  TempStorage& storage_;
};

template <class T, int x, int items, BlockLoadAlgorithm algorithm = BLOCK_LOAD_DIRECT, int y = 1, int z = 1>
struct BlockLoad {
  using TempStorage =
      std::conditional_t<algorithm >= BLOCK_LOAD_TRANSPOSE, detail::Tile<x * y * z * items * sizeof(T)>, NullType>;
  BlockLoad() = default;
  explicit BlockLoad(TempStorage&) {}

  template <class Iterator>
  void Load(Iterator tile, T (&values)[items], int count = x * y * z * items) {
    for (int i = 0; i < items; ++i) {
      const int position = detail::position<x * y * z, items, algorithm == BLOCK_LOAD_STRIPED>(i);
      if (position < count) values[i] = tile[position];
    }
    if (algorithm == BLOCK_LOAD_TRANSPOSE) __syncthreads();
    if (algorithm > BLOCK_LOAD_TRANSPOSE) __syncwarp();
  }
  template <class Iterator, class Other>
  void Load(Iterator tile, T (&values)[items], int count, Other other) {
    for (T& value : values) value = other;
    Load(tile, values, count);
  }
};

template <class T, int x, int items, BlockStoreAlgorithm algorithm = BLOCK_STORE_DIRECT, int y = 1, int z = 1>
struct BlockStore {
  using TempStorage =
      std::conditional_t<algorithm >= BLOCK_STORE_TRANSPOSE, detail::Tile<x * y * z * items * sizeof(T)>, NullType>;
  BlockStore() = default;
  explicit BlockStore(TempStorage&) {}

  template <class Iterator>
  void Store(Iterator tile, T (&values)[items], int count = x * y * z * items) {
    if (algorithm == BLOCK_STORE_TRANSPOSE) __syncthreads();
    if (algorithm > BLOCK_STORE_TRANSPOSE) __syncwarp();
    for (int i = 0; i < items; ++i) {
      const int position = detail::position<x * y * z, items, algorithm == BLOCK_STORE_STRIPED>(i);
      if (position < count) tile[position] = values[i];
    }
  }
};

#endif

}  // namespace cub
