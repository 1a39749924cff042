// Stacks, and switching between them. A kernel's thread needs one of its own only while it waits.
#pragma once

#include <sys/mman.h>

#include <system_error>

#include "bridge.h"

#if !defined(__x86_64__) || defined(VGPU_PORTABLE_FIBERS)
#include <ucontext.h>
#endif

namespace vgpu {

// Address space that costs nothing until it is touched, and then is zero.
class Mapping {
 public:
  explicit Mapping(size_t nbytes) : nbytes_(nbytes) {
    void* bytes = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED)
      throw std::system_error(errno, std::generic_category(), "no memory for a kernel's threads");
    madvise(bytes, nbytes, MADV_NOHUGEPAGE);
    bytes_ = static_cast<char*>(bytes);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(bytes_, nbytes_); }

  char* bytes() const { return bytes_; }
  bool holds(const char* address) const { return size_t(address - bytes_) < nbytes_; }

 private:
  char* bytes_;
  const size_t nbytes_;
};

#if defined(__x86_64__) && !defined(VGPU_PORTABLE_FIBERS)

// Twenty times as fast as swapcontext, which makes a system call.
extern "C" void vgpu_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden vgpu_switch_stacks
  .type vgpu_switch_stacks, @function
vgpu_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

class Context {
 public:
  // `entry` must not return.
  void prepare(char* stack, size_t nbytes, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + nbytes);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 8;
  }
  void switch_to(Context& next) { vgpu_switch_stacks(&pointer_, next.pointer_); }

 private:
  void* pointer_;
};

#else

class Context {
 public:
  void prepare(char* stack, size_t nbytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = nbytes};
    makecontext(&context_, entry, 0);
  }
  void switch_to(Context& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

#endif

}  // namespace vgpu
