// CUDA's refusals are written in Python (vgpu/_cuda/rules). This decides which calls need to be shown to them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/plan.h"

namespace vgpu {

inline std::atomic<bool> reports_implicit_syncs;

// Calls one of the functions in vgpu/_cuda/routing/callbacks.py, and returns its answer.
c10::IValue call_python(const char* what, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// What one call's operands are like.
class Survey {
 public:
  Survey(const Plan& plan, c10::DeviceIndex index) : plan_(plan), device_(device_type, index) {}

  void add(const at::Tensor& tensor, size_t position) {
    if (!tensor.defined()) return;
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (impl.is_wrapped_number()) return;
    dtypes_ |= bit(impl.dtype().toScalarType());
    if (C10_UNLIKELY(impl.device() != device_)) add_foreign(tensor, position);
    many_dims_ |= impl.dim() > kMostDims;
    if (C10_UNLIKELY(plan_.recipe.checked_when & kLarge)) large_ |= impl.numel() > INT32_MAX;
  }
  void add(const c10::Scalar&, size_t) {}
  void add(const c10::IValue& argument, size_t position);

  bool needs_check() const {
    return misplaced_ || many_dims_ ||
           (scalars_ && scalars_ != plan_.allowed_scalars->load(std::memory_order_relaxed)) ||
           (dtypes_ & plan_.recipe.checked_dtypes) || (plan_.recipe.checked_when && condition_holds());
  }
  // Raises if a card would.
  void check(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) const;
  uint64_t dtypes() const { return dtypes_; }

 private:
  static constexpr int64_t kMostDims = 25;  // CUDA's kernels hold sizes and strides in arrays of this length

  void add_foreign(const at::Tensor& tensor, size_t position);
  bool condition_holds() const;

  const Plan& plan_;
  const c10::Device device_;
  uint64_t dtypes_ = 0;
  uint64_t scalars_ = 0;  // the positions of 0-dim CPU inputs
  bool misplaced_ = false;
  bool many_dims_ = false;
  bool large_ = false;
};

}  // namespace vgpu
