// cub's scans, reductions and sorts of whole arrays. Each is a launch of one thread, and so is checked like any other.
#pragma once

#include <iterator>
#include <limits>

#include "../cuda_fp16.h"
#include "cub_block.h"

#ifdef __CUDACC__
namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2];
  int selector = 0;

  DoubleBuffer(T* current = nullptr, T* alternate = nullptr) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

namespace detail {

template <class Iterator>
using ValueOf = typename std::iterator_traits<Iterator>::value_type;

// A call with no storage only asks how much it needs.
template <class Launch>
cudaError_t with_storage(void* storage, size_t& nbytes, size_t needed, Launch launch) {
  if (!storage) return nbytes = needed, cudaSuccess;
  if (nbytes < needed) return cudaErrorInvalidValue;
  launch();
  return cudaPeekAtLastError();
}

template <bool is_inclusive, class Input, class Output, class Combine, class T>
__global__ void scan(Input input, Output output, Combine combine, T running, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const T value = input[i];
    if (!is_inclusive) output[i] = running;
    running = is_inclusive && i == 0 ? value : T(combine(running, value));
    if (is_inclusive) output[i] = running;
  }
}

// In halves, so that a long sum of floats keeps its precision.
template <class T, class Input, class Combine>
T fold_halves(Input input, Combine combine, size_t first, size_t count) {
  if (count == 1) return input[first];
  return combine(fold_halves<T>(input, combine, first, count / 2),
                 fold_halves<T>(input, combine, first + count / 2, count - count / 2));
}

template <class Input, class Output, class Combine, class T>
__global__ void reduce(Input input, Output output, Combine combine, T initial, size_t count) {
  output[0] = count ? T(combine(initial, fold_halves<T>(input, combine, 0, count))) : initial;
}

// A key's bits, in the order of the keys.
template <class Key>
uint64_t sortable(Key key) {
  using Word = vgpu::Bits<sizeof(Key)>;
  constexpr Word sign = Word(1) << (8 * sizeof(Key) - 1);
  const Word bits = __builtin_bit_cast(Word, key);
  if (std::is_integral_v<Key>) return std::is_signed_v<Key> ? Word(bits ^ sign) : bits;
  return bits > sign ? Word(~bits) : Word(bits | sign);  // the two zeros are equal
}

// By bytes, from the lowest. The passes alternate between the storage and the output, so that the last ends there.
template <class Key, class Value>
__global__ void radix_sort(const Key* keys, const Value* values, Key* sorted_keys, Value* sorted_values,
                           Key* spare_keys, Value* spare_values, size_t count, int first_bit, int end_bit,
                           bool is_descending) {
  for (int passes = max((end_bit - first_bit + 7) / 8, 1); passes; --passes, first_bit += 8) {
    Key* next_keys = passes % 2 ? sorted_keys : spare_keys;
    Value* next_values = passes % 2 ? sorted_values : spare_values;
    const unsigned mask = (1 << min(end_bit - first_bit, 8)) - 1, flip = is_descending ? mask : 0;
    size_t starts[257] = {};
    for (size_t i = 0; i < count; ++i) ++starts[(sortable(keys[i]) >> first_bit & mask ^ flip) + 1];
    for (int digit = 1; digit < 256; ++digit) starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < count; ++i) {
      const size_t place = starts[sortable(keys[i]) >> first_bit & mask ^ flip]++;
      next_keys[place] = keys[i];
      if (values) next_values[place] = values[i];
    }
    keys = next_keys, values = values ? next_values : nullptr;
  }
}

template <class Key, class Value>
cudaError_t sort(void* storage, size_t& nbytes, const Key* keys, Key* sorted_keys, const Value* values,
                 Value* sorted_values, size_t count, int first_bit, int end_bit, cudaStream_t stream,
                 bool is_descending) {
  const size_t key_bytes = (count * sizeof(Key) + 255) / 256 * 256;
  const size_t value_bytes = std::is_same_v<Value, NullType> ? 0 : count * sizeof(Value);
  return with_storage(storage, nbytes, key_bytes + value_bytes + 256, [&] {
    char* spare = (char*)storage + -uintptr_t(storage) % 16;
    radix_sort<<<1, 1, 0, stream>>>(keys, values, sorted_keys, sorted_values, (Key*)spare, (Value*)(spare + key_bytes),
                                    count, first_bit, end_bit, is_descending);
  });
}

}  // namespace detail

struct DeviceScan {
  template <class Input, class Output, class Combine>
  static cudaError_t InclusiveScan(void* storage, size_t& nbytes, Input input, Output output, Combine combine,
                                   size_t count, cudaStream_t stream = nullptr) {
    return detail::with_storage(storage, nbytes, 1, [&] {
      detail::scan<true><<<1, 1, 0, stream>>>(input, output, combine, detail::ValueOf<Input>{}, count);
    });
  }
  template <class Input, class Output, class Combine, class T>
  static cudaError_t ExclusiveScan(void* storage, size_t& nbytes, Input input, Output output, Combine combine,
                                   T initial, size_t count, cudaStream_t stream = nullptr) {
    using Total = std::decay_t<decltype(combine(initial, *input))>;
    return detail::with_storage(storage, nbytes, 1, [&] {
      detail::scan<false><<<1, 1, 0, stream>>>(input, output, combine, Total(initial), count);
    });
  }
  template <class Input, class Output>
  static cudaError_t InclusiveSum(void* storage, size_t& nbytes, Input input, Output output, size_t count,
                                  cudaStream_t stream = nullptr) {
    return InclusiveScan(storage, nbytes, input, output, Sum(), count, stream);
  }
  template <class Input, class Output>
  static cudaError_t ExclusiveSum(void* storage, size_t& nbytes, Input input, Output output, size_t count,
                                  cudaStream_t stream = nullptr) {
    return ExclusiveScan(storage, nbytes, input, output, Sum(), detail::ValueOf<Input>{}, count, stream);
  }
};

struct DeviceReduce {
  template <class Input, class Output, class Combine, class T>
  static cudaError_t Reduce(void* storage, size_t& nbytes, Input input, Output output, size_t count, Combine combine,
                            T initial, cudaStream_t stream = nullptr) {
    using Total = std::decay_t<decltype(combine(initial, *input))>;
    return detail::with_storage(storage, nbytes, 1, [&] {
      detail::reduce<<<1, 1, 0, stream>>>(input, output, combine, Total(initial), count);
    });
  }

#define VGPU_REDUCTION(name, initial)                                                              \
  template <class Input, class Output>                                                             \
  static cudaError_t name(void* storage, size_t& nbytes, Input input, Output output, size_t count, \
                          cudaStream_t stream = nullptr) {                                         \
    return Reduce(storage, nbytes, input, output, count, cub::name(), initial, stream);            \
  }
  VGPU_REDUCTION(Sum, detail::ValueOf<Output>{})
  VGPU_REDUCTION(Min, std::numeric_limits<detail::ValueOf<Input>>::max())
  VGPU_REDUCTION(Max, std::numeric_limits<detail::ValueOf<Input>>::lowest())
#undef VGPU_REDUCTION
};

struct DeviceRadixSort {
#define VGPU_SORTS(suffix, is_descending)                                                                             \
  template <class Key, class Value>                                                                                   \
  static cudaError_t SortPairs##suffix(void* storage, size_t& nbytes, const Key* keys, Key* sorted_keys,              \
                                       const Value* values, Value* sorted_values, size_t count, int first_bit = 0,    \
                                       int end_bit = 8 * sizeof(Key), cudaStream_t stream = nullptr) {                \
    return detail::sort(storage, nbytes, keys, sorted_keys, values, sorted_values, count, first_bit, end_bit, stream, \
                        is_descending);                                                                               \
  }                                                                                                                   \
  template <class Key, class Value>                                                                                   \
  static cudaError_t SortPairs##suffix(void* storage, size_t& nbytes, DoubleBuffer<Key>& keys,                        \
                                       DoubleBuffer<Value>& values, size_t count, int first_bit = 0,                  \
                                       int end_bit = 8 * sizeof(Key), cudaStream_t stream = nullptr) {                \
    const cudaError_t error = SortPairs##suffix(storage, nbytes, keys.Current(), keys.Alternate(), values.Current(),  \
                                                values.Alternate(), count, first_bit, end_bit, stream);               \
    if (storage) keys.selector ^= 1, values.selector ^= 1;                                                            \
    return error;                                                                                                     \
  }                                                                                                                   \
  template <class Key>                                                                                                \
  static cudaError_t SortKeys##suffix(void* storage, size_t& nbytes, const Key* keys, Key* sorted_keys, size_t count, \
                                      int first_bit = 0, int end_bit = 8 * sizeof(Key),                               \
                                      cudaStream_t stream = nullptr) {                                                \
    return detail::sort<Key, NullType>(storage, nbytes, keys, sorted_keys, nullptr, nullptr, count, first_bit,        \
                                       end_bit, stream, is_descending);                                               \
  }
  VGPU_SORTS(, false)
  VGPU_SORTS(Descending, true)
#undef VGPU_SORTS
};

}  // namespace cub
#endif
