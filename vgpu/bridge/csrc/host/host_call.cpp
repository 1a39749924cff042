#include "host/host_call.h"

#include "host/output_size.h"
#include "memory/ledger.h"

namespace vgpu {

thread_local std::unique_ptr<HostCall::Workspace> HostCall::spare_workspace;

HostCall::HostCall(const c10::OperatorHandle& op, const Plan& plan, const OpScope& scope,
                   c10::function_ref<torch::jit::Stack()> arguments)
    : op_(op),
      plan_(plan),
      arguments_(arguments),
      thread_(scope.state()),
      device_(device_type, thread_.device),
      below_autograd_(kAboveKernel),
      plain_memory_(thread_, nullptr) {
  note_use();
  index = device_.index();
  pool = scope.pool();
  if (!pool) {
    newest_ = newest_pool(device_.index());
    pool = newest_.get();
  }
  workspace_ = spare_ ? std::move(spare_) : std::make_unique<Workspace>();
  aliases().begin(pool, device_.index());
}

HostCall::~HostCall() {
  stack().clear();
  aliases().end();
  spare_ = std::move(workspace_);
}

at::Tensor HostCall::lend_foreign(const at::Tensor& tensor, size_t position) {
  const Parameter& parameter = plan_.parameters[position];
  if (!tensor.defined()) return tensor;
  if (tensor.is_cpu() && parameter.any_device) note_transfer(pool, tensor.numel() * tensor.itemsize());
  if (is_cuda()) return tensor.is_cpu() ? tensor : aliases().lend(tensor, parameter.access);  // the rules have passed
  if (tensor.is_cpu() && (parameter.any_device || (tensor.dim() == 0 && parameter.access == Access::read)))
    return tensor;
  TORCH_CHECK(tensor.device().type() == device_type && op_.operator_name().name == "aten::copy_",
              "Expected all tensors to be on the same device, but found at least two devices, ", device_, " and ",
              tensor.device(), "! (when checking argument ", op_.schema().arguments()[position].name(), " of ",
              op_.operator_name(), ")");
  return aliases().lend(tensor, parameter.access);
}

// Wrong bytes could send a kernel out of bounds, or into a write that its schema does not declare. A matrix product
// does neither, and reads most of a model, so its operands are verified only afterwards.
void HostCall::verify_before_kernel() {
  const std::string_view name = op_.operator_name().name;
  const bool is_product = name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm";
  if (!is_product || aliases().has_written_operands() || !aliases().are_all_strided()) aliases().verify();
}

void HostCall::verify_after_kernel() try {
  if (lost_scratch) raise(*lost_scratch);
  aliases().verify();
} catch (const c10::Error&) {
  aliases().mark_writes_lost();
  throw;
}

void HostCall::note_large_request() {
  if (!may_give_up) return;
  may_give_up = false;  // the caller is asked only once
  const torch::jit::Stack arguments = arguments_();
  gave_up = allocates_only_its_output(op_, arguments) || predict_output_bytes(op_, arguments) > largest_computed;
  if (gave_up) throw TooLarge();
}

bool HostCall::may_exceed_capacity(size_t nbytes) {
  if (outputs_fit_) return true;
  const torch::jit::Stack arguments = arguments_();
  if (allocates_only_its_output(op_, arguments)) return false;
  const auto output_bytes = predict_output_bytes(op_, arguments);
  // With no way to tell, allow what scratch might plausibly take. If it is an output, adoption refuses it.
  if (!output_bytes) return nbytes <= std::max<size_t>(64 << 20, 8 * aliases().pinned_bytes());
  return outputs_fit_ = has_room(pool, index, *output_bytes);
}

}  // namespace vgpu
