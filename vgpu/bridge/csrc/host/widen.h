// Runs a CPU kernel in a wider dtype than its operands have, and rounds the results once. That is how CUDA's
// kernels compute, and it serves where the CPU's kernel lacks the dtype or is slow in it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/plan.h"

namespace vgpu {

// `stack` has the op's arguments as CPU tensors. Operands of mixed dtypes are left to the kernel to accept or refuse.
void call_widened(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack);

}  // namespace vgpu
