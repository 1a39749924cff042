#include "attention.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>

#include <bit>

#include "plan.h"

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
                   context.userEnabledCuDNNSDP(), context.deterministicAlgorithms(),
                   context.deterministicAlgorithmsWarnOnly(), at::GradMode::is_enabled()});
  for (const at::SDPBackend backend : context.sDPPriorityOrder()) question.push_back(int64_t(backend));
}

bool is_plain_operand(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kFloat && tensor.dim() == 4 && tensor.numel() > 0 && tensor.stride(3) == 1 &&
         std::ranges::count(tensor.strides(), 1) == 1;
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
  op.redispatchBoxed(kStandInKeys, &stack);
  if (is_whole) last_question = question, last_answer = stack.back().toInt();
  return stack.back().toInt();
}

bool attend_plainly(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const auto efficient =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_scaled_dot_product_efficient_attention", "");
  if (op != efficient) return false;
  const at::Tensor &query = stack[0].toTensor(), &key = stack[1].toTensor(), &value = stack[2].toTensor();
  const auto bias = stack[3].toOptional<at::Tensor>();
  const bool for_backward = stack[4].toBool(), drops = stack[5].toDouble() != 0, is_causal = stack[6].toBool();
  if (for_backward || drops || !is_plain_operand(query) || !is_plain_operand(key) || !is_plain_operand(value) ||
      (bias && (!bias->defined() || bias->scalar_type() != c10::kFloat)))
    return false;
  const auto [batches, heads, width] = std::tuple(query.size(0), query.size(1), query.size(3));
  if (key.sizes() != value.sizes() || key.size(0) != batches || heads % key.size(1) || key.size(3) != width)
    return false;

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
