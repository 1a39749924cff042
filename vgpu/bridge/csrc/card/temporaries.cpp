#include "card/temporaries.h"

#include <ATen/Context.h>

#include <unordered_map>

#include "card/rules.h"
#include "core/ivalues.h"
#include "memory/ledger.h"

namespace vgpu {
namespace {

// `Temporary` in vgpu/_cuda/temporaries/registry.py describes the fields.
struct Temporary {
  int64_t nbytes, card, per_result_elements;
};

// Answers are cached, since asking Python takes longer than a small op does.
std::vector<Temporary> temporaries_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  constexpr size_t kMostRemembered = 8192;
  static auto& answers = *new std::unordered_map<std::string, std::vector<Temporary>>;
  std::string key = op.operator_name().name + '.' + op.operator_name().overload_name;
  const at::Context& context = at::globalContext();
  key += {context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly()};
  for (const c10::IValue& argument : arguments) describe(argument, key);
  {
    std::lock_guard lock(tables_mutex);
    if (const auto found = answers.find(key); found != answers.end()) return found->second;
  }
  const std::vector<int64_t> fields = call_python("size_temporaries", op, arguments).toIntVector();
  std::vector<Temporary> blocks;
  for (size_t i = 0; i < fields.size(); i += 3) blocks.push_back({fields[i], fields[i + 1], fields[i + 2]});
  std::lock_guard lock(tables_mutex);
  if (answers.size() >= kMostRemembered) answers.clear();
  answers.try_emplace(std::move(key), blocks);
  return blocks;
}

// As cuBLAS takes it: no gaps, and each matrix of a batch by rows or by columns.
bool is_dense_matrix(const at::Tensor& operand) {
  return operand.is_non_overlapping_and_dense() &&
         (operand.dim() != 3 || operand.stride(1) == 1 || operand.stride(2) == 1);
}

bool is_on_another_device(const c10::IValue& argument, const at::Tensor& operand) {
  return argument.isTensor() && argument.toTensor().defined() && argument.toTensor().device() != operand.device();
}

bool is_large(const at::Tensor& operand) {
  // What small operands need is a few blocks of 512 bytes, and not worth a call to Python.
  constexpr size_t kSmall = 16 << 10;
  return operand.defined() && operand.is_cuda() && operand.key_set().has(c10::DispatchKey::Dense) &&
         operand.nbytes() >= kSmall;
}

}  // namespace

bool may_take_temporaries(const Plan& plan, const at::Tensor& operand) {
  const Temporaries when = plan.recipe.temporaries;
  if (when == Temporaries::never || !is_large(operand)) return false;
  if (when == Temporaries::unless_dense) return !is_dense_matrix(operand);
  return when == Temporaries::always || !operand.is_contiguous();
}

bool may_take_temporaries(const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  if (plan.recipe.temporaries == Temporaries::never) return false;
  bool may = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& operand) {
      const auto is_elsewhere = [&](const c10::IValue& other) { return is_on_another_device(other, operand); };
      may = may || may_take_temporaries(plan, operand) ||
            (plan.recipe.any_device && is_large(operand) && std::ranges::any_of(arguments, is_elsewhere));
    });
  }
  return may;
}

void book_temporaries(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceIndex index,
                  c10::ArrayRef<c10::IValue> results) {
  struct Booked {
    int64_t nbytes;
    void* entry;
  };
  c10::SmallVector<Booked, 8> held;
  vram_error error;
  bool fits = true;
  for (auto [nbytes, card, per_result_elements] : temporaries_of(op, arguments)) {
    if (per_result_elements) nbytes *= results[0].toTensor().numel() / per_result_elements;
    if (nbytes < 0) {
      const auto last = std::ranges::find(held.rbegin(), held.rend(), -nbytes, &Booked::nbytes);
      TORCH_INTERNAL_ASSERT(last != held.rend(), op.operator_name(), " frees a temporary that it does not hold");
      vram.refund(last->entry);
      held.erase(std::prev(last.base()));
    } else if (nbytes > 0) {
      const c10::DeviceIndex where = card < 0 ? index : c10::DeviceIndex(card);
      void* entry = vram.book(ledgers[where], nbytes, current_stream(where), &error);
      if (!(fits = entry)) break;
      held.push_back({nbytes, entry});
    }
  }
  std::for_each(held.rbegin(), held.rend(), [](const Booked& block) { vram.refund(block.entry); });
  if (!fits) raise(error);
}

}  // namespace vgpu
