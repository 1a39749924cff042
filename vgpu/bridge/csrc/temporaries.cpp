#include "temporaries.h"

#include <unordered_map>

#include "card.h"
#include "rules.h"
#include "values.h"

namespace vgpu {
namespace {

// Python takes longer to answer than a small op takes to run.
std::vector<int64_t> scratch_sizes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  constexpr size_t kMostRemembered = 8192;
  static auto& answers = *new std::unordered_map<std::string, std::vector<int64_t>>;
  std::string key = op.operator_name().name + '.' + op.operator_name().overload_name;
  for (const c10::IValue& argument : arguments) describe(argument, key);
  {
    std::lock_guard lock(tables_mutex);
    if (const auto found = answers.find(key); found != answers.end()) return found->second;
  }
  const std::vector<int64_t> sizes = tell_python("size_scratch", op, arguments).toIntVector();
  std::lock_guard lock(tables_mutex);
  if (answers.size() >= kMostRemembered) answers.clear();
  answers.try_emplace(std::move(key), sizes);
  return sizes;
}

}  // namespace

bool may_take_scratch(const Plan& plan, const at::Tensor& operand) {
  // What small operands need is a few blocks of 512 bytes, and not worth a call to Python.
  constexpr size_t kSmall = 16 << 10;
  const Scratch when = plan.recipe.scratch;
  if (when == Scratch::never || !operand.defined() || !operand.is_cuda()) return false;
  if (!operand.key_set().has(c10::DispatchKey::Dense) || operand.nbytes() < kSmall) return false;
  if (when == Scratch::unless_dense) return !operand.is_non_overlapping_and_dense();
  return when == Scratch::always || !operand.is_contiguous();
}

bool may_take_scratch(const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  if (plan.recipe.scratch == Scratch::never) return false;
  bool may = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& operand) { may |= may_take_scratch(plan, operand); });
  }
  return may;
}

void book_scratch(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceIndex index) {
  const std::vector<int64_t> sizes = scratch_sizes(op, arguments);
  c10::SmallVector<void*, 8> entries;
  vram_error error;
  for (const int64_t nbytes : sizes) {
    void* entry = vram.book(ledgers[index], nbytes, current_stream(index), &error);
    if (!entry) break;
    entries.push_back(entry);
  }
  std::for_each(entries.rbegin(), entries.rend(), vram.refund);
  if (entries.size() < sizes.size()) raise(error);
}

}  // namespace vgpu
