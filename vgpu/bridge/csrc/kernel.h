// The kernels that the bridge gives torch's dispatcher. vgpu/_routes.py decides which op gets which.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace vgpu {

enum class Route : int {
  host,           // the CPU's kernel, on CPU aliases of the operands
  device,         // the same kernel on the device tensors themselves: it only makes views, or calls other ops
  host_by_entry,  // the host route once for each entry of its tensor lists, so that they are not all pinned at once
};

// Bit i of `any_device` is set if argument i may be on another device than the rest.
void register_route(const char* name, const char* overload, c10::DispatchKey key, Route route, uint64_t any_device);
// For ops that have no route, such as custom ones.
void register_fallback();
void register_native_kernels();
void register_autocast();

// Null if the tensor has no memory in a pool.
void* pool_of(const c10::TensorImpl& tensor);

// Registrations last as long as their library, so these are never destroyed.
torch::Library& library(const std::string& name_space, c10::DispatchKey key);

}  // namespace vgpu
