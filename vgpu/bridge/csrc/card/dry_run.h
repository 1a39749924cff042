// For `vgpu fit`: an op on a large tensor only makes its results, of the shapes that its Meta kernel gives.
//
// A storage past the limit is unmaterialized: its bytes are never touched. A small one is unknown if its values come from a
// unmaterialized one. It holds placeholders, and ops on it are computed as usual, so that the program can go on.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "core/plan.h"

namespace vgpu {

// A kernel on small operands is about to make a large result.
struct TooLarge final : std::exception {};

// `compute` runs the op for real. Either way, the op's results replace its arguments on the stack.
void dry_run(const c10::OperatorHandle& op, const Plan& plan, torch::jit::Stack& stack,
                   c10::function_ref<void(bool may_give_up)> compute);

}  // namespace vgpu
