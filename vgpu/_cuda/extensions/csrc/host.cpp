// The functions of abi.h that the host calls.
#include <vgpu/runtime_calls.h>

#include <cstring>
#include <stdexcept>

#include "launch.h"

namespace vgpu {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> configurations;  // an argument's own evaluation may launch a kernel
thread_local Kernel** identified;
thread_local int error;
thread_local bool error_is_unseen;

int launch_with(Kernel& kernel, const char* arguments, const Configuration& c, bool is_cooperative) {
  return ask("launch", &kernel, arguments, c.grid.x, c.grid.y, c.grid.z, c.block.x, c.block.y, c.block.z, c.shared,
             c.stream, is_cooperative);
}

}  // namespace

int call(const char* function, const int64_t* arguments, size_t count) {
  const int code = bridge ? bridge->call(function, arguments, count) : int{cudaErrorCudartUnloading};
  if (code) error = code;
  return code;
}

int last_error(bool clears) {
  error_is_unseen = false;
  return clears ? std::exchange(error, 0) : error;
}

const char* error_text(int code, bool as_name) {
#define NAME(name, number) \
  if (as_name && code == number) return #name;
  VGPU_ERRORS(NAME)
#undef NAME
  const char* text = "unrecognized error code";
  if (!as_name && bridge) ask("error_text", &text, code);
  return text;
}

void configure(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
}

bool identify(Kernel& kernel) {
  if (identified) *identified = &kernel;
  return identified;
}

void launch(Kernel& kernel, const char* arguments) {
  if (configurations.empty())
    throw std::logic_error(std::string("the kernel ") + kernel.name + " was called without <<<...>>>");
  const Configuration configuration = configurations.back();
  configurations.pop_back();
  if (launch_with(kernel, arguments, configuration, false)) error_is_unseen = true, ask("raise_unless_seen", error);
}

// The function takes none of its parameters from this call. They need only room, which it may write to.
Kernel& kernel_at(const void* function) {
  struct Room {
    char bytes[32 << 10];
  };
  Kernel* kernel = nullptr;
  identified = &kernel;
  if (function) reinterpret_cast<void (*)(Room)>(const_cast<void*>(function))({});
  identified = nullptr;
  if (!kernel) throw std::invalid_argument("CUDA error: invalid device function");
  return *kernel;
}

int launch_by_address(const void* function, dim3 grid, dim3 block, void** values, size_t shared, cudaStream_t stream,
                      bool is_cooperative) {
  Kernel& kernel = kernel_at(function);
  std::vector<char> arguments(kernel.argument_bytes + 1);
  for (uint32_t i = 0; i < kernel.parameter_count; ++i)
    std::memcpy(arguments.data() + kernel.parameters[i].offset, values[i], kernel.parameters[i].nbytes);
  return launch_with(kernel, arguments.data(), {grid, block, shared, stream}, is_cooperative);
}

EXPORT void vgpu_connect(const Bridge* services) { bridge = services; }
EXPORT Kernel* vgpu_kernel_at(const void* function) { return &kernel_at(function); }

// Whether this thread's last launch failed and the extension has not asked. It then counts as asked.
EXPORT bool vgpu_take_unseen_error() { return error_is_unseen && last_error(true); }

}  // namespace vgpu
