// Tells an output that does not fit from a CPU kernel's scratch, before either is touched.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace vgpu {

// True for elementwise ops on one float dtype: the commonest way to run out, and settled without importing
// torch's Python shape functions.
bool allocates_only_its_output(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// The device memory that an op's results will take, if that can be known without running it.
std::optional<size_t> predict_output_bytes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace vgpu
