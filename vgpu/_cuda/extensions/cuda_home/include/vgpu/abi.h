// All that a built extension and vgpu's runtime know of each other. A change here makes earlier builds unusable.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

typedef struct CUstream_st* cudaStream_t;

// The runtime changes these between threads. To a kernel they are constants, whose reads the compiler does not check.
#ifndef VGPU_PER_THREAD
#define VGPU_PER_THREAD extern __attribute__((tls_model("initial-exec"))) __thread const
#endif

#pragma GCC visibility push(default)

#ifdef __CUDACC__
// A type with a constructor, as dim3 has, would not count as constant.
VGPU_PER_THREAD uint3 threadIdx, blockIdx, blockDim, gridDim;
#endif

namespace vgpu {

VGPU_PER_THREAD bool is_in_lockstep;

struct Parameter {
  enum : uint32_t { kPointer = 1, kToConstant = 2, kToNumbers = 4 };  // the last: to data that holds no pointer
  uint32_t offset, nbytes, flags;
};

// _cuda/extensions/runtime/native.py has the same fields.
struct Kernel {
  const char* name;
  const char* parameter_names;         // with spaces between them
  void (*run)(const char* arguments);  // one thread
  const Parameter* parameters;
  uint32_t parameter_count, argument_bytes;
  uint32_t max_threads;  // from __launch_bounds__
  uint32_t is_checked;
  int32_t max_dynamic_shared = -1;  // from cudaFuncSetAttribute
  uint32_t needs_lockstep = 0;      // a launch found a race too late to start again
};

struct SharedVariable {
  const char* name;
  size_t nbytes;
};

// For the host.

// Calls a function of _cuda/extensions/runtime/api.py. It returns CUDA's error code, which also becomes the last error.
int call(const char* function, const int64_t* arguments, size_t count);
int last_error(bool clears);
const char* error_text(int code, bool as_name);

// `k<<<c>>>(a)` becomes `configure(c), k(a)`, and the body of `k` becomes calls of the next two.
void configure(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t stream = nullptr);
// True if `kernel_at` made the call, whose arguments then mean nothing.
bool identify(Kernel& kernel);
void launch(Kernel& kernel, const char* arguments);

Kernel& kernel_at(const void* function);
int launch_by_address(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream,
                      bool is_cooperative);

// For a kernel.

bool is_in_kernel();
void* static_shared(const SharedVariable& variable);
void* dynamic_shared();

struct Votes {
  int yes, all;
};
Votes sync_block(int line, bool vote);
void sync_grid(int line);

enum class WarpOp { sync, shuffle, ballot, match };
// Waits for the lanes of the mask. `source` is the lane that a shuffle reads.
uint64_t sync_warp(WarpOp op, unsigned mask, uint64_t value, int source);
unsigned active_lanes(int line);

// The thread has read a value that it may be waiting for another to change.
void spin();
void fence();
void check_atomic(const volatile void* address, size_t nbytes);
void check_range(const void* address, size_t nbytes, bool is_store);
// The thread has come to the end of its kernel without a `return`.
void reach_end();
// It is leaving a function by `return;`. A kernel may do nothing but call that function.
void leave_early();
// Around each branch and loop, in lockstep.
void enter_construct();
void leave_construct();

int print(const char* format, ...);
[[noreturn]] void fail_assertion(const char* condition, const char* file, unsigned line, const char* function);
[[noreturn]] void trap();
uint64_t nanoseconds();

}  // namespace vgpu

#pragma GCC visibility pop
