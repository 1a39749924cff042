// One run of a CPU kernel for the device: lend the operands, run, adopt the results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "core/plan.h"
#include "memory/scratch.h"

namespace vgpu {

class HostCall final : ScratchOwner {
 public:
  // `arguments` boxes the op's arguments, and is called only when the device is nearly full.
  HostCall(const c10::OperatorHandle& op, const Plan& plan, const OpScope& scope,
           c10::function_ref<torch::jit::Stack()> arguments);
  ~HostCall();

  // Raises if the operand is on a device that a card would refuse here.
  at::Tensor lend(const at::Tensor& tensor, size_t position) {
    if (tensor.defined() && tensor.device() == device_)
      return aliases().lend(tensor, plan_.parameters[position].access);
    return lend_foreign(tensor, position);
  }

  template <typename Kernel>
  void run(Kernel&& kernel) {
    if (C10_UNLIKELY(aliases().has_mapped_operands())) verify_before_kernel();
    if (aliases().has_written_operands()) allow_overdraft(thread_, pool);
    {
      ScratchScope pool_memory(thread_, this);
      kernel();
    }
    if (C10_UNLIKELY(aliases().has_mapped_operands() || lost_scratch)) verify_after_kernel();
    aliases().write_back();
  }

  at::Tensor adopt(at::Tensor result) {
    return aliases().adopt(std::move(result), plan_.recipe.python_kernel || plan_.recipe.python_kernel_dtypes);
  }

  // Empty, and with room left from earlier calls.
  torch::jit::Stack& stack() { return workspace_->stack; }

  bool may_give_up = false;  // with TooLarge
  bool gave_up = false;

 private:
  struct Workspace {
    Aliases aliases;
    torch::jit::Stack stack;
  };
  static thread_local std::unique_ptr<Workspace> spare_workspace;

  Aliases& aliases() { return workspace_->aliases; }
  at::Tensor lend_foreign(const at::Tensor& tensor, size_t position);
  void verify_before_kernel();
  void verify_after_kernel();
  bool may_exceed_capacity(size_t nbytes) override;
  void note_large_request() override;

  const c10::OperatorHandle& op_;
  const Plan& plan_;
  const c10::function_ref<torch::jit::Stack()> arguments_;
  ThreadState& thread_;
  const c10::Device device_;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd_;
  const ScratchScope plain_memory_;  // a custom op's kernel may be the caller
  PoolRef newest_;
  std::unique_ptr<Workspace>& spare_ = spare_workspace;
  std::unique_ptr<Workspace> workspace_;
  bool outputs_fit_ = false;
};

}  // namespace vgpu
