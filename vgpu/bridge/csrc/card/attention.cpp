#include "card/attention.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>

#include <bit>

#include "core/plan.h"

namespace vgpu {
namespace {

using Question = c10::SmallVector<int64_t, 72>;

// Returns false for a tensor that has no plain sizes.
bool add_operand(const at::Tensor& tensor, Question& question) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_python_dispatch() || impl.has_symbolic_sizes_strides() || !impl.key_set().has(c10::DispatchKey::Dense) ||
      impl.is_nested())
    return false;
  question.append({impl.dim(), int64_t(tensor.scalar_type()), impl.storage_offset(), impl.requires_grad()});
  question.append(impl.sizes().begin(), impl.sizes().end());
  question.append(impl.strides().begin(), impl.strides().end());
  return true;
}

void add_settings(Question& question) {
  at::Context& context = at::globalContext();
  question.append({context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                   context.userEnabledCuDNNSDP(), context.userEnabledOverrideableSDP(),
                   context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
                   at::GradMode::is_enabled()});
  for (const at::SDPBackend backend : context.sDPPriorityOrder()) question.push_back(int64_t(backend));
}

// No card refuses rows that start at multiples of 16 bytes, or this many heads.
bool is_plain_operand(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() && tensor.device() == device && tensor.scalar_type() == c10::kFloat && tensor.dim() == 4 &&
         tensor.numel() > 0 && tensor.stride(3) == 1 &&
         (tensor.stride(0) | tensor.stride(1) | tensor.stride(2) | tensor.storage_offset()) % 4 == 0 &&
         tensor.size(1) <= 65535;
}

}  // namespace

int64_t choose_card_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                              std::optional<double> scale, bool grouped) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_sdp_choice", "");
  static thread_local Question last_question;
  static thread_local int64_t last_answer;

  Question question{std::bit_cast<int64_t>(dropout), is_causal, grouped};
  add_settings(question);
  const bool is_whole = add_operand(query, question) && add_operand(key, question) && add_operand(value, question) &&
                        (!mask || !mask->defined() || add_operand(*mask, question));
  if (is_whole && question == last_question) return last_answer;

  torch::jit::Stack stack{query, key, value, mask, dropout, is_causal, scale, grouped};
  const auto order = at::globalContext().sDPPriorityOrder();  // which a process's first choice may change
  op.redispatchBoxed(kPythonKernelKeys, &stack);
  if (is_whole && order == at::globalContext().sDPPriorityOrder())
    last_question = question, last_answer = stack.back().toInt();
  return stack.back().toInt();
}

bool is_plain_attention(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const auto efficient =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_scaled_dot_product_efficient_attention", "");
  if (op != efficient) return false;
  const at::Tensor &query = arguments[0].toTensor(), &key = arguments[1].toTensor(), &value = arguments[2].toTensor();
  const bool for_backward = arguments[4].toBool(), drops = arguments[5].toDouble() != 0;
  const auto is_plain = [&](const at::Tensor& tensor) { return is_plain_operand(tensor, query.device()); };
  if (for_backward || drops || !query.defined() || !is_plain(query) || !is_plain(key) || !is_plain(value)) return false;
  const auto [batches, heads, width] = std::tuple(query.size(0), query.size(1), query.size(3));
  if (key.sizes() != value.sizes() || key.size(0) != batches || heads % key.size(1) || key.size(3) != width)
    return false;
  if (arguments[3].isNone()) return true;
  const at::Tensor& bias = arguments[3].toTensor();
  return is_plain(bias) && bias.sizes().equals({batches, heads, query.size(2), key.size(2)});
}

bool attend_plainly(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (!is_plain_attention(op, stack)) return false;
  const at::Tensor &query = stack[0].toTensor(), &key = stack[1].toTensor(), &value = stack[2].toTensor();
  const auto bias = stack[3].toOptional<at::Tensor>();
  const bool is_causal = stack[6].toBool();
  const int64_t batches = query.size(0), heads = query.size(1);
  at::Tensor output = std::get<0>(at::cpu::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, 0, is_causal, bias, stack[7].toOptional<double>()));
  if (const at::Tensor rows = output.transpose(1, 2); !rows.is_contiguous()) output = rows.contiguous().transpose(1, 2);
  const auto no_state = [] {
    at::Tensor zero = at::detail::empty_cpu({}, c10::kLong);
    *zero.mutable_data_ptr<int64_t>() = 0;
    return zero;
  };
  stack.clear();
  torch::jit::push(stack, std::move(output), at::Tensor(at::detail::empty_cpu({batches, heads, 0}, c10::kFloat)),
                   no_state(), no_state());
  return true;
}

}  // namespace vgpu
