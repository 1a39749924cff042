// The functions of abi.h that a kernel calls.
#include <chrono>
#include <cstdarg>
#include <stdexcept>

#include "worker.h"

namespace vgpu {
namespace {

inline Worker& worker_in_kernel() {
  if (!this_worker) throw std::logic_error("a function for kernels was called on the host, which nvcc would refuse");
  return *this_worker;
}

inline Scheduler& scheduler() { return worker_in_kernel().scheduler; }

}  // namespace

bool is_in_kernel() { return this_worker; }
void* static_shared(const SharedVariable& variable) { return worker_in_kernel().shared.find(variable); }
void* dynamic_shared() { return worker_in_kernel().shared.dynamic(); }

Votes sync_block(int line, bool vote) { return scheduler().sync_block(line, vote, false, CALLER); }
void sync_grid(int line) { scheduler().sync_block(line, false, true, CALLER); }
uint64_t sync_warp(WarpOp op, unsigned mask, uint64_t value, int source) {
  return scheduler().sync_warp(op, mask, value, source, CALLER);
}
unsigned active_lanes(int line) { return scheduler().active_lanes(line); }

void spin() {
  if (this_worker) scheduler().spin();
}

void fence() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  scheduler().has_fence = true;
  if (std::atomic<bool>& has_fence = scheduler().launch().has_fence; !has_fence) has_fence = true;
}

void reach_end() { scheduler().reach_end(); }
void leave_early() {
  if (this_worker) scheduler().leave_early();
}
void enter_construct() { scheduler().enter_construct(); }
void leave_construct() { scheduler().leave_construct(); }

int print(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text = nullptr;
  const int length = vasprintf(&text, format, arguments);
  va_end(arguments);
  if (length < 0) return length;
  this_worker ? void(this_worker->printed.append(text, length)) : void(std::fwrite(text, 1, length, stdout));
  std::free(text);
  return length;
}

void fail_assertion(const char* condition, const char* file, unsigned line, const char*) {
  if (!this_worker)
    throw std::logic_error(file + (':' + std::to_string(line)) + ": Assertion `" + condition + "` failed.");
  scheduler().fail(scheduler().finding(Finding::kAssertion, CALLER, "Assertion `%s` failed", condition));
}

void trap() { scheduler().fail(scheduler().finding(Finding::kTrap, CALLER, "a call of __trap()")); }

uint64_t nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace vgpu
