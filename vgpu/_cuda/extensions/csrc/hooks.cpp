// A checked build is compiled for ThreadSanitizer and parts of UndefinedBehaviorSanitizer, and linked with these
// functions in place of theirs. So the compiler calls us before each access. The host's code does too, to no effect.
#include <stdexcept>

#include "worker.h"

namespace vgpu {
namespace {

[[gnu::noinline]] void check_slowly(Worker& worker, const Access& access) {
  Scheduler& scheduler = worker.scheduler;
  if (is_in_lockstep) scheduler.step(access.is_store ? Scheduler::kStore : Scheduler::kLoad);
  if (access.manner == kVolatile && !access.is_store) scheduler.spin();
  if (access.is_store && access.manner != kAtomic) scheduler.note_store();
  if (worker.shared.holds(access.address)) return worker.shared.check(access);
  if (access.manner == kVolatile) scheduler.try_lockstep();  // lanes may be exchanging values without a barrier
  worker.global.check(access);
}

[[gnu::always_inline]] inline void check(const void* pointer, size_t nbytes, bool is_store, Stamp manner,
                                         const void* place) {
  Worker* worker = this_worker;
  const char* address = static_cast<const char*>(pointer);
  if (!worker) return;
  if (worker->shared.holds(address)) {
    if (!is_store && !manner && worker->shared.try_load(address, nbytes)) return;
  } else if (worker->scheduler.holds_private(address)) {
    return;
  } else if (!manner && !is_in_lockstep) {
    return worker->global.check({address, nbytes, is_store, manner, place});
  }
  check_slowly(*worker, {address, nbytes, is_store, manner, place});
}

void check_alignment(const void* address, size_t alignment, const void* place) {
  // A card would keep a thread's own array in registers, which need none.
  if (!this_worker || uintptr_t(address) % alignment == 0) return;
  Scheduler& scheduler = this_worker->scheduler;
  if (scheduler.holds_private(static_cast<const char*>(address))) return;
  scheduler.fail(
      scheduler.finding(Finding::kMisaligned, place, "the address %p is not a multiple of %zu", address, alignment));
}

void doubt(const void* place, const char* text) {
  if (!this_worker || this_worker->scheduler.has_warned(place)) return;
  this_worker->scheduler.warn(this_worker->scheduler.finding(Finding::kDoubt, place, "%s", text));
}

}  // namespace

void check_atomic(const volatile void* address, size_t nbytes) {
  check_alignment(const_cast<const void*>(address), nbytes, CALLER);
  check(const_cast<const void*>(address), nbytes, true, kAtomic, CALLER);
}

void check_range(const void* address, size_t nbytes, bool is_store) {
  if (nbytes) check(address, nbytes, is_store, 0, CALLER);
}

#define ACCESSES(nbytes)                                                                              \
  EXPORT void __tsan_read##nbytes(void* at) { check(at, nbytes, false, 0, CALLER); }                  \
  EXPORT void __tsan_write##nbytes(void* at) { check(at, nbytes, true, 0, CALLER); }                  \
  EXPORT void __tsan_volatile_read##nbytes(void* at) { check(at, nbytes, false, kVolatile, CALLER); } \
  EXPORT void __tsan_volatile_write##nbytes(void* at) { check(at, nbytes, true, kVolatile, CALLER); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

EXPORT void __tsan_read_range(void* at, size_t nbytes) { check(at, nbytes, false, 0, CALLER); }
EXPORT void __tsan_write_range(void* at, size_t nbytes) { check(at, nbytes, true, 0, CALLER); }
EXPORT void __tsan_init() {}
EXPORT void __tsan_vptr_update(void*, void*) {}

// The compiler leaves the atomics themselves to these. They come from the host's code, such as a tensor's counts.
#define UPDATE(bits, name, builtin)                                                                   \
  EXPORT uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t value, int) { \
    return check(at, bits / 8, true, kAtomic, CALLER), builtin(at, value, __ATOMIC_SEQ_CST);          \
  }
#define COMPARE(bits, name)                                                                                        \
  EXPORT int __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t* expected, uint##bits##_t value, int, \
                                          int) {                                                                   \
    check(at, bits / 8, true, kAtomic, CALLER);                                                                    \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);            \
  }
#define ATOMICS(bits)                                                                            \
  EXPORT uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* at, int) {                    \
    return check(at, bits / 8, false, kAtomic, CALLER), __atomic_load_n(at, __ATOMIC_SEQ_CST);   \
  }                                                                                              \
  EXPORT void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int) {       \
    check(at, bits / 8, true, kVolatile, CALLER), __atomic_store_n(at, value, __ATOMIC_SEQ_CST); \
  }                                                                                              \
  UPDATE(bits, exchange, __atomic_exchange_n)                                                    \
  UPDATE(bits, fetch_add, __atomic_fetch_add)                                                    \
  UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                    \
  UPDATE(bits, fetch_and, __atomic_fetch_and)                                                    \
  UPDATE(bits, fetch_or, __atomic_fetch_or)                                                      \
  UPDATE(bits, fetch_xor, __atomic_fetch_xor)                                                    \
  COMPARE(bits, compare_exchange_strong)                                                         \
  COMPARE(bits, compare_exchange_weak)
ATOMICS(8)
ATOMICS(16)
ATOMICS(32)
ATOMICS(64)

EXPORT void __tsan_atomic_thread_fence(int) { std::atomic_thread_fence(std::memory_order_seq_cst); }
EXPORT void __tsan_atomic_signal_fence(int) {}

// Where the host's processor does otherwise than a card with what C++ leaves undefined.

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log_alignment;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const TypeMismatch* data, void* address) {
  check_alignment(address, size_t{1} << data->log_alignment, CALLER);
}

EXPORT void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  if (!this_worker) throw std::domain_error("integer division by zero in the host code of a CUDA extension");
  Scheduler& scheduler = this_worker->scheduler;
  scheduler.fail(
      scheduler.finding(Finding::kFault, CALLER, "integer division by zero, which gives any value on a card"));
}

EXPORT void __ubsan_handle_builtin_unreachable(void*) {
  if (!this_worker) throw std::logic_error("the host code of a CUDA extension has reached __builtin_unreachable()");
  Scheduler& scheduler = this_worker->scheduler;
  scheduler.fail(scheduler.finding(Finding::kTrap, CALLER, "a call of __builtin_unreachable()"));
}

EXPORT void __ubsan_handle_float_cast_overflow(void*, void*) {
  doubt(CALLER, "a float does not fit the integer that it is cast to. A card gives the nearest one, and vgpu may not");
}

EXPORT void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) {
  doubt(CALLER, "a shift by the integer's width or more. A card shifts all the bits out, and vgpu may not");
}

}  // namespace vgpu
