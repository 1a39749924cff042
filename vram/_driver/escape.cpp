// Many libraries answer a CUDA error with exit() or abort(), or ignore it and crash. This leaves such a library's
// function instead, as longjmp would. What the function held is leaked, which is better than losing the process.
#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>
#include <unwind.h>

#include <mutex>
#include <stdexcept>

#include "libcuda.h"

extern "C" void Py_Initialize();

namespace libcuda {
namespace {

struct Exit {
  Escape how;
  uintptr_t stack_pointer;  // the caller's
  uintptr_t callee;
};
thread_local Exit allowed;

constexpr int kFatalSignals[] = {SIGABRT, SIGSEGV, SIGFPE, SIGILL};
struct sigaction earlier_actions[NSIG];

void on_fatal_signal(int number, siginfo_t* info, void* context) {
  try_escape();
  const struct sigaction& earlier = earlier_actions[number];
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    sigaction(number, &earlier, nullptr);
    raise(number);
  } else if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

void catch_fatal_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int number : kFatalSignals) sigaction(number, &action, &earlier_actions[number]);
}

// Runs in place of the abandoned function, and returns to its caller.
[[maybe_unused]] void* land() {
  const Escape how = allowed.how;
  forbid_escape();
  settings.on_escape(how);
  if (how == Escape::kThrow) throw std::runtime_error("a library gave up after a call to the CUDA driver");
  return nullptr;
}

void land_in([[maybe_unused]] _Unwind_Context* caller) {
#ifdef __x86_64__
  ucontext_t context;
  getcontext(&context);
  greg_t* registers = context.uc_mcontext.gregs;
  const int preserved[][2] = {{REG_RBX, 3}, {REG_RBP, 6}, {REG_R12, 12}, {REG_R13, 13}, {REG_R14, 14}, {REG_R15, 15}};
  for (const auto& numbers : preserved) registers[numbers[0]] = _Unwind_GetGR(caller, numbers[1]);
  registers[REG_RSP] = _Unwind_GetCFA(caller) - sizeof(void*);  // where the return address still lies
  registers[REG_RIP] = reinterpret_cast<greg_t>(&land);
  for (int number : kFatalSignals) sigdelset(&context.uc_sigmask, number);
  setcontext(&context);
#endif
}

Dl_info locate(const void* address) {
  Dl_info info = {};
  dladdr(address, &info);
  return info;
}

// Not by function, since compilers move a function's error paths into one of their own.
bool are_in_one_library(uintptr_t first, uintptr_t second) {
  return locate(reinterpret_cast<void*>(first)).dli_fbase == locate(reinterpret_cast<void*>(second)).dli_fbase;
}

_Unwind_Reason_Code find_exit(_Unwind_Context* frame, void* state) {
  uintptr_t& callee = *static_cast<uintptr_t*>(state);
  if (_Unwind_GetCFA(frame) == allowed.stack_pointer && are_in_one_library(callee, allowed.callee)) land_in(frame);
  callee = _Unwind_GetRegionStart(frame);
  return _URC_NO_REASON;
}

void* const own_base = locate(earlier_actions).dli_fbase;
void* const python_base = locate(reinterpret_cast<void*>(&Py_Initialize)).dli_fbase;

_Unwind_Reason_Code add_frame(_Unwind_Context* frame, void* state) {
  const Dl_info place = locate(reinterpret_cast<char*>(_Unwind_GetIP(frame)) - 1);
  if (place.dli_fbase == own_base) return _URC_NO_REASON;
  const bool is_python = place.dli_fbase == python_base;
  const char* library = is_python ? "python" : place.dli_fname ? place.dli_fname : "";
  static_cast<Call*>(state)->frames.push_back(
      {library, place.dli_sname ? place.dli_sname : "", _Unwind_GetCFA(frame), _Unwind_GetRegionStart(frame)});
  return is_python ? _URC_END_OF_STACK : _URC_NO_REASON;
}

}  // namespace

void report(Request request, const char* importer) {
  Call call{request, importer, {}};
  _Unwind_Backtrace(add_frame, &call);
  settings.on_call(call);
}

void allow_escape(const Call& call, size_t caller, Escape how) {
  static std::once_flag once;
  std::call_once(once, catch_fatal_signals);
  allowed = {how, call.frames[caller].stack_pointer, call.frames[caller - 1].function};
}

void forbid_escape() { allowed.how = Escape::kNone; }

void try_escape() {
  uintptr_t callee = 0;
  if (allowed.how != Escape::kNone) _Unwind_Backtrace(find_exit, &callee);
}

}  // namespace libcuda
