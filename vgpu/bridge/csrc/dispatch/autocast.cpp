// Autocast with CUDA's policy. The lists of ops are torch's own; boxed kernels apply them, because torch's
// templates for the same job would double the time to build the bridge.
#include <ATen/autocast_mode.h>

#include "core/devices.h"
#include "core/ivalues.h"
#include "dispatch/kernel.h"

namespace vgpu {
namespace {

enum class CastTo {
  lower_precision,
  float32,
  float32_output,  // by the op's `dtype` argument, unless the caller set it
  widest,
};

c10::ScalarType widest_dtype(c10::ArrayRef<c10::IValue> arguments) {
  c10::ScalarType dtype = at::autocast::get_autocast_dtype(device_type);
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument,
                    [&](const at::Tensor& tensor) { dtype = at::autocast::prioritize(dtype, tensor, device_type); });
  }
  return dtype;
}

template <CastTo policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const size_t count = op.schema().arguments().size();
  c10::IValue* arguments = stack->data() + stack->size() - count;
  if (policy == CastTo::float32_output) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), device_type)) dtype = c10::kFloat;
  } else {
    const c10::ScalarType dtype = policy == CastTo::float32  ? c10::kFloat
                                  : policy == CastTo::widest ? widest_dtype(torch::jit::last(*stack, count))
                                                             : at::autocast::get_autocast_dtype(device_type);
    for (size_t i = 0; i < count; ++i) {
      arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, device_type);
      });
    }
  }
  op.callBoxed(stack);
}

void refuse_binary_cross_entropy(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false,
              "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Use "
              "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or turn autocast off around the call.");
}

template <CastTo policy>
void register_policy(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    registrations("aten", c10::DispatchKey::AutocastPrivateUse1)
        .impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<policy>>());
  }
}

}  // namespace

void register_autocast() {
  registrations("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
#define OP_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  register_policy<CastTo::lower_precision>({AT_FORALL_LOWER_PRECISION_FP(OP_NAME)});
  register_policy<CastTo::float32>({AT_FORALL_FP32(OP_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  register_policy<CastTo::float32_output>({AT_FORALL_FP32_SET_OPT_DTYPE(OP_NAME)});
  register_policy<CastTo::widest>({AT_FORALL_PROMOTE(OP_NAME)});
#undef OP_NAME
  registrations("aten", c10::DispatchKey::AutocastPrivateUse1)
      .impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<&refuse_binary_cross_entropy>());
}

}  // namespace vgpu
