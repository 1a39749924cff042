// Atomics, and the loads and stores that give the cache a hint.
#pragma once

#include "sync.h"
#include "vectors.h"

namespace vgpu {

// The checks see one atomic access, and not this loop.
template <class T, class Update>
__attribute__((no_sanitize_thread)) T replace_atomically(T* address, Update update) {
  using Word = Bits<sizeof(T)>;
  Word old = __atomic_load_n((Word*)address, __ATOMIC_ACQUIRE), wanted;
  do {
    wanted = __builtin_bit_cast(Word, T(update(__builtin_bit_cast(T, old))));
  } while (!__atomic_compare_exchange_n((Word*)address, &old, wanted, true, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE));
  if (wanted == old) spin();
  return __builtin_bit_cast(T, old);
}

template <class T, class Update>
T atomic(T* address, Update update) {
  if (VGPU_CHECKED) check_atomic(address, sizeof(T));
  return replace_atomically(address, update);
}

}  // namespace vgpu

// Each has the overloads that a card has and no others, so that a call that nvcc refuses is refused here too.
#define VGPU_ATOMIC(name, T, result)                                          \
  inline T name(T* address, T value) {                                        \
    return vgpu::atomic(address, [value](T old) { return result; });          \
  }                                                                           \
  inline T name##_block(T* address, T value) { return name(address, value); } \
  inline T name##_system(T* address, T value) { return name(address, value); }

#define VGPU_COMPARE_AND_SWAP(T)                                                                            \
  inline T atomicCAS(T* address, T expected, T value) {                                                     \
    return vgpu::atomic(address, [=](T old) { return old == expected ? value : old; });                     \
  }                                                                                                         \
  inline T atomicCAS_block(T* address, T expected, T value) { return atomicCAS(address, expected, value); } \
  inline T atomicCAS_system(T* address, T expected, T value) { return atomicCAS(address, expected, value); }

#define VGPU_ORDER_AND_BITS(T)                         \
  VGPU_ATOMIC(atomicMin, T, value < old ? value : old) \
  VGPU_ATOMIC(atomicMax, T, value > old ? value : old) \
  VGPU_ATOMIC(atomicAnd, T, old& value)                \
  VGPU_ATOMIC(atomicOr, T, old | value)                \
  VGPU_ATOMIC(atomicXor, T, old ^ value)

#define VGPU_INTEGER_ATOMICS(T)          \
  VGPU_ORDER_AND_BITS(T)                 \
  VGPU_COMPARE_AND_SWAP(T)               \
  VGPU_ATOMIC(atomicAdd, T, old + value) \
  VGPU_ATOMIC(atomicExch, T, value)

VGPU_INTEGER_ATOMICS(int)
VGPU_INTEGER_ATOMICS(unsigned)
VGPU_INTEGER_ATOMICS(unsigned long long)
VGPU_ORDER_AND_BITS(long long)
VGPU_COMPARE_AND_SWAP(unsigned short)
VGPU_ATOMIC(atomicSub, int, old - value)
VGPU_ATOMIC(atomicSub, unsigned, old - value)
VGPU_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
VGPU_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
VGPU_ATOMIC(atomicAdd, float, old + value)
VGPU_ATOMIC(atomicExch, float, value)
VGPU_ATOMIC(atomicAdd, double, old + value)

#undef VGPU_INTEGER_ATOMICS
#undef VGPU_ORDER_AND_BITS
#undef VGPU_COMPARE_AND_SWAP
#undef VGPU_ATOMIC

#if __CUDA_ARCH__ >= 900
inline float2 atomicAdd(float2* address, float2 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y)};
}
inline float4 atomicAdd(float4* address, float4 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y), atomicAdd(&address->z, value.z),
          atomicAdd(&address->w, value.w)};
}
#endif

#define VGPU_LOAD(name)      \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
#define VGPU_STORE(name)                               \
  template <class T>                                   \
  void name(T* address, std::common_type_t<T> value) { \
    *address = value;                                  \
  }

VGPU_LOAD(__ldg)
VGPU_LOAD(__ldca)
VGPU_LOAD(__ldcs)
VGPU_LOAD(__ldlu)
VGPU_STORE(__stwb)
VGPU_STORE(__stcg)
VGPU_STORE(__stcs)
VGPU_STORE(__stwt)
#undef VGPU_LOAD
#undef VGPU_STORE

// These two pass the multiprocessor's cache, so a kernel may poll with them.
template <class T>
T __ldcg(const T* address) {
  vgpu::spin();
  return *address;
}
template <class T>
T __ldcv(const T* address) {
  return __ldcg(address);
}

// An asynchronous copy is done at once.
inline void __pipeline_memcpy_async(void* target, const void* source, size_t nbytes, size_t zeros = 0) {
  vgpu_memcpy(target, source, nbytes - zeros);
  vgpu_memset((char*)target + nbytes - zeros, 0, zeros);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t) {}
