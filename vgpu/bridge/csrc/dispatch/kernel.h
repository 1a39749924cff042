// The kernels that the bridge gives torch's dispatcher. vgpu/_backend/routes.py decides which op gets which.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "core/plan.h"

namespace vgpu {

void register_route(const char* name, const char* overload, c10::DispatchKey key, const Recipe& recipe);
// For ops that have no route, such as custom ones.
void register_fallback();
void register_storage_ops();
void register_autocast();

// Null if the tensor has no memory in a pool.
void* pool_of(const c10::TensorImpl& tensor);

// Registrations last as long as their library, so these are never destroyed.
torch::Library& registrations(const std::string& name_space, c10::DispatchKey key);

}  // namespace vgpu
