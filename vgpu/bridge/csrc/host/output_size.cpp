#include "host/output_size.h"

#include <ATen/EmptyTensor.h>

#include "core/ivalues.h"
#include "memory/scratch.h"

namespace vgpu {

bool allocates_only_its_output(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  bool one_float_dtype = true;
  std::optional<c10::ScalarType> dtype;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.dim() == 0) return;
      one_float_dtype &= tensor.is_floating_point() && dtype.value_or(tensor.scalar_type()) == tensor.scalar_type();
      dtype = tensor.scalar_type();
    });
  }
  return one_float_dtype && op.hasTag(at::Tag::pointwise) && !op.schema().is_mutable();
}

std::optional<size_t> predict_output_bytes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) try {
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta)) return std::nullopt;
  ScratchScope plain_memory(this_thread, nullptr);
  std::vector<std::pair<c10::Storage, size_t>> existing;
  const auto to_meta = [&](const at::Tensor& tensor) {
    if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
    at::Tensor meta = at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    existing.emplace_back(meta.storage(), std::max(meta.storage().nbytes(), tensor.storage().nbytes()));
    return meta;
  };
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) {
      stack.emplace_back();
    } else {
      stack.push_back(argument.isDevice() ? c10::Device(c10::kMeta) : map_tensors(argument, to_meta));
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);

  size_t total = 0;
  for (const c10::IValue& result : stack) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      const size_t nbytes = tensor.storage().nbytes();
      const auto same = [&](const auto& entry) { return entry.first.is_alias_of(tensor.storage()); };
      const auto operand = std::find_if(existing.begin(), existing.end(), same);
      if (operand == existing.end() || operand->second < nbytes) total += nbytes;
    });
  }
  return total;
} catch (const std::exception&) {
  return std::nullopt;  // the shape depends on values, or the operands are not dense
}

}  // namespace vgpu
