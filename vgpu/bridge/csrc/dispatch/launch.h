// Describes an op's call as a Launch, for the observers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/observer.h"
#include "core/plan.h"

namespace vgpu {

// `body` replaces the op's arguments on the stack by its results. Call this only if `is_observed()`.
void run_as_launch(const c10::OperatorHandle& op, const Plan& plan, c10::DeviceIndex device, torch::jit::Stack& stack,
                   c10::function_ref<void()> body);

// Tells a function of each launch once it is done, or with null stops that. Python's side is _cuda/launches.py.
using LaunchCallback = void (*)(const char* name, int device, int64_t stream, const Range* reads, size_t read_count,
                                const Range* writes, size_t write_count);
void set_launch_callback(LaunchCallback callback);

}  // namespace vgpu
