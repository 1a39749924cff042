// The four basic operations on a few numbers, without the CPU's kernel, whose set-up costs far more than the work.
// Each result is one correctly rounded operation, so it has the CPU's bits whichever instructions compute it.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/plan.h"

namespace vgpu {

// The op's result. Undefined, with nothing done, unless the call is plain: small contiguous tensors of one shape
// and dtype, or one of them and a Python number.
at::Tensor try_arithmetic(Arithmetic kind, bool in_place, const OpScope& scope, const at::Tensor& self,
                          const at::Tensor& other, const c10::Scalar& alpha = 1);

}  // namespace vgpu
