// What the translator turns CUDA's keywords into. See _cuda/extensions/compiler/translation.py.
#pragma once

#include <stdio.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "abi.h"

namespace vgpu {
namespace detail {

template <class T, class = void>
constexpr bool kIsNumbers = false;
template <class T>
constexpr bool kIsNumbers<T, std::void_t<decltype(sizeof(T))>> =
    std::is_floating_point_v<T> || (alignof(T) > 1 && alignof(T) < alignof(void*));

template <class T>
constexpr uint32_t kFlags = 0;
template <class T>
constexpr uint32_t kFlags<T*> =
    Parameter::kPointer | (std::is_const_v<T> ? Parameter::kToConstant : 0) |
    (kIsNumbers<std::conditional_t<std::is_object_v<T>, T, char>> ? Parameter::kToNumbers : 0);

template <size_t count>
struct Layout {
  Parameter parameters[count + 1];
  uint32_t nbytes;
};

template <class... Types>
constexpr Layout<sizeof...(Types)> lay_out() {
  Layout<sizeof...(Types)> layout{};
  [[maybe_unused]] size_t next = 0;
  ((layout.nbytes = (layout.nbytes + alignof(Types) - 1) / alignof(Types) * alignof(Types),
    layout.parameters[next++] = {layout.nbytes, sizeof(Types), kFlags<Types>}, layout.nbytes += sizeof(Types)),
   ...);
  return layout;
}

template <class Body, class Positions, class Function>
struct Entry;

template <class Body, size_t... positions, class... Types>
struct Entry<Body, std::index_sequence<positions...>, void (*)(Types...)> {
  static constexpr auto layout = lay_out<std::decay_t<Types>...>();
  static_assert(layout.nbytes <= 32764, "a kernel's parameters take at most 32,764 bytes");

  template <size_t position>
  static constexpr size_t kOffset = layout.parameters[position].offset;

  __attribute__((flatten)) static void run(const char* arguments) {
    Body::run(*(std::decay_t<Types>*)(arguments + kOffset<positions>)...);
  }

  static void start(const char* name, const char* names, unsigned max_threads, const std::decay_t<Types>&... values) {
    static Kernel kernel{name,          names,       run,         layout.parameters, sizeof...(Types),
                         layout.nbytes, max_threads, VGPU_CHECKED};
    if (identify(kernel)) return;
    char arguments[layout.nbytes + 1] = {};
    (__builtin_memcpy(arguments + kOffset<positions>, (const void*)__builtin_addressof(values), sizeof values), ...);
    launch(kernel, arguments);
  }
};

template <class... Types>
std::index_sequence_for<Types...> positions_of(void (*)(Types...));

}  // namespace detail

// `Body::run` has the kernel's own parameters and statements.
template <class Body>
using Entry = detail::Entry<Body, decltype(detail::positions_of(&Body::run)), decltype(&Body::run)>;

constexpr unsigned launch_bounds(unsigned threads = 1024, unsigned = 0, unsigned = 0) { return threads; }

// In lockstep, lanes that part in a branch or a loop meet again at its end.
struct Construct {
  __attribute__((always_inline)) Construct() {
    if (__builtin_expect(is_in_lockstep, false)) enter_construct();
  }
  __attribute__((always_inline)) ~Construct() {
    if (__builtin_expect(is_in_lockstep, false)) leave_construct();
  }
};

// These are errors only in code that is compiled, so a header may have helpers that no kernel calls.
__attribute__((error("vgpu does not support inline PTX"))) void inline_ptx();
__attribute__((error("vgpu does not support dynamic parallelism"))) void configure_in_kernel(dim3, dim3, size_t = 0,
                                                                                             cudaStream_t = nullptr);

}  // namespace vgpu

// In device code these take the place of the functions without the prefix.

template <class... Arguments>
inline int vgpu_printf(const char* format, Arguments... arguments) {
  return vgpu::print(format, arguments...);
}

[[noreturn]] inline void vgpu___assert_fail(const char* condition, const char* file, unsigned line,
                                            const char* function) {
  vgpu::fail_assertion(condition, file, line, function);
}

inline void* vgpu_memcpy(void* target, const void* source, size_t nbytes) {
  if (VGPU_CHECKED) vgpu::check_range(source, nbytes, false), vgpu::check_range(target, nbytes, true);
  return __builtin_memcpy(target, source, nbytes);
}

inline void* vgpu_memset(void* target, int value, size_t nbytes) {
  if (VGPU_CHECKED) vgpu::check_range(target, nbytes, true);
  return __builtin_memset(target, value, nbytes);
}

__attribute__((error("vgpu does not support malloc in a kernel"))) void* vgpu_malloc(size_t);

namespace std {
using ::vgpu_malloc, ::vgpu_memcpy, ::vgpu_memset, ::vgpu_printf;
}
