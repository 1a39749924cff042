// Takes the place of the CUDA driver in this process, and reports each native call that would have reached it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(hidden)
namespace libcuda {

constexpr int kNoDevice = 100;  // the same number in the driver's errors and the runtime's

// These two are in the order of their namesakes in vgpu/_cuda/driver.py.
enum class Request { kLoad, kProbe, kWork, kUnknown };
enum class Escape { kNone, kReturn, kReturnToPython, kThrow };

struct Frame {
  std::string library, symbol;  // the symbol is empty unless it is exported
  uintptr_t stack_pointer, function;
};

struct Call {
  Request request;
  std::string importer;       // the library that made the call, if its table of imports tells
  std::vector<Frame> frames;  // from the innermost, up to Python's
};

// hooks.cpp

struct Settings {
  std::vector<std::string> probes, host_only;  // functions of the driver and the runtime
  std::vector<std::string> untouched;          // prefixes of the paths of libraries that get no hooks
  void (*on_call)(const Call&);
  void (*on_escape)(Escape);
};
extern Settings& settings;

// Puts the hooks into the libraries that were loaded since the last call.
void hook_new_libraries();

// For a call of the driver's own functions, from the code at `caller`.
void report_driver_use(const void* caller);

// escape.cpp

void report(Request request, const char* importer = "");

// Should this thread try to end the process from within `call.frames[caller - 1]`, it goes on in the caller instead.
void allow_escape(const Call& call, size_t caller, Escape how);
void forbid_escape();
// Does not return if the escape is allowed.
void try_escape();

}  // namespace libcuda
#pragma GCC visibility pop
