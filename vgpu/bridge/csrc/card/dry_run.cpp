#include "card/dry_run.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include <unordered_map>
#include <unordered_set>

#include "card/layouts.h"
#include "card/rules.h"
#include "core/ivalues.h"
#include "core/observer.h"
#include "host/aliases.h"
#include "memory/scratch.h"

namespace vgpu {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

// Our Python shape functions, for ops whose results depend on values (vgpu/_fit/dry_run.py). Those that are
// under the second key too are used even if the operands are small, and hold placeholders.
constexpr c10::DispatchKey kShapeKey = c10::DispatchKey::PrivateUse2, kPlaceholderKey = c10::DispatchKey::PrivateUse1;
constexpr size_t kMostZeroedBytes = size_t{1} << 30, kMostFilledHostBytes = 16 << 20;

// Weak references keep these storages' addresses from being given to other storages.
auto& placeholder_storages = *new std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>;
// The same by address, since a CUDA extension's kernel has only pointers. A block's entry goes when it is freed.
auto& placeholder_blocks = *new std::unordered_set<const void*>;

bool has_bytes(const at::Tensor& tensor) { return tensor.is_cuda() && tensor.has_storage(); }

void note_placeholders(const at::Tensor& tensor) {
  if (!has_bytes(tensor) || is_unmaterialized(tensor)) return;
  static size_t next_sweep = 0;
  std::lock_guard lock(tables_mutex);
  if (placeholder_storages.size() >= next_sweep) {
    std::erase_if(placeholder_storages, [](const auto& entry) { return entry.second.expired(); });
    next_sweep = 2 * placeholder_storages.size() + 1024;
  }
  placeholder_storages.try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl());
  const c10::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (data.get() && !part_of(data)) placeholder_blocks.insert(data.get());
}

template <typename Test>
bool any_tensor(Arguments values, Test&& test) {
  bool found = false;
  for (const c10::IValue& value : values) for_each_tensor(value, [&](const at::Tensor& t) { found |= test(t); });
  return found;
}

// Ones keep divisions and logarithms finite, and zeros are valid indices.
void fill_with_placeholders(const at::Tensor& tensor) {
  if (tensor.is_cuda() ? is_unmaterialized(tensor) : tensor.nbytes() > kMostFilledHostBytes) return;
  tensor.fill_(tensor.is_floating_point() ? 1 : 0);
}

at::Tensor meta_like(const at::Tensor& tensor) {
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Outcome run_on_meta(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments, bool by_values) {
  const auto convert = [&](const at::Tensor& tensor) {
    if (tensor.is_cpu() && (by_values || tensor.unsafeGetTensorImpl()->is_wrapped_number())) return tensor;
    return by_values && !is_unmaterialized(tensor) && !has_placeholders(tensor) ? tensor.cpu() : meta_like(tensor);
  };
  Outcome outcome;
  for (const c10::IValue& argument : arguments) {
    outcome.arguments.push_back(argument.isGenerator() ? c10::IValue()
                                : argument.isDevice()  ? c10::Device(c10::kMeta)
                                                       : map_tensors(argument, convert));
  }
  const bool has_meta = op.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  const auto keys = by_values                                ? c10::DispatchKeySet(kShapeKey)
                    : plan.recipe.python_kernel && !has_meta ? kPythonKernelKeys
                                                             : c10::DispatchKeySet(c10::DispatchKey::Meta);
  op.redispatchBoxed(keys, &(outcome.results = outcome.arguments));
  return outcome;
}

Outcome predict(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments, bool may_use_values = true) {
  if (may_use_values && op.hasKernelForDispatchKey(kShapeKey))
    return run_on_meta(op, plan, arguments, /*by_values=*/true);
  static auto& outcomes = *new std::unordered_map<std::string, Outcome>;
  std::string key = op.operator_name().name + '.' + op.operator_name().overload_name +
                    c10::toString(c10::get_default_dtype_as_scalartype());
  key += at::globalContext().userEnabledCuDNN();
  const bool is_pointwise = op.hasTag(at::Tag::pointwise);  // an optimizer's factors change at every step
  for (const c10::IValue& argument : arguments) describe(is_pointwise && argument.isDouble() ? 0.0 : argument, key);
  {
    std::lock_guard lock(tables_mutex);
    if (const auto found = outcomes.find(key); found != outcomes.end()) return found->second;
  }
  Outcome outcome = run_on_meta(op, plan, arguments, /*by_values=*/false);
  correct_layouts(op, outcome.arguments, outcome.results);
  Outcome kept = outcome;
  std::lock_guard lock(tables_mutex);
  outcomes.try_emplace(std::move(key), std::move(kept));
  return outcome;
}

// The device tensor for a result on meta, or for a small one whose placeholders a shape function chose.
at::Tensor realize(const at::Tensor& result, bool on_host, bool fills) {
  const auto options = result.options().device(on_host ? c10::kCPU : device_type);
  const at::Tensor tensor = result.new_empty_strided(result.sizes(), result.strides(), options);
  if (!fills) return tensor;
  result.is_meta() ? fill_with_placeholders(tensor) : void(tensor.copy_(result));
  note_placeholders(tensor);
  return tensor;
}

void skip(const c10::OperatorHandle& op, const Plan& plan, const Outcome& outcome, Stack& stack, bool fills = true) {
  const Arguments arguments = torch::jit::last(stack, plan.parameters.size());
  Stack written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Access access = plan.parameters[i].access;
    if (access == Access::read) continue;
    if (access == Access::out && arguments[i].isTensor()) {
      const at::Tensor &out = arguments[i].toTensor(), &meta = outcome.arguments[i].toTensor();
      if (out.sizes() != meta.sizes()) out.resize_(meta.sizes()).as_strided_(meta.sizes(), meta.strides());
    }
    written.push_back(arguments[i]);
    if (!fills) continue;
    if (access == Access::out || op.operator_name().name == "aten::copy_")
      for_each_tensor(arguments[i], fill_with_placeholders);
    for_each_tensor(arguments[i], note_placeholders);
  }
  // An op returns its `out` arguments, which come last, or else the first that it writes.
  const auto& returns = op.schema().returns();
  const size_t outs = std::ranges::count(plan.parameters, Access::out, &Parameter::access);
  auto operand = outs ? written.end() - outs : written.begin();
  Stack results;
  for (size_t i = 0; i < returns.size(); ++i) {
    const auto make = [&](const at::Tensor& result) {
      return realize(result, plan.recipe.host_results >> i & 1, fills);
    };
    const bool is_operand = returns[i].alias_info() && returns[i].alias_info()->isWrite();
    results.push_back(is_operand ? *operand++ : map_tensors(outcome.results[i], make));
  }
  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

// Gives real bytes to the unmaterialized operands of an op that has no shape function, unless they are too many.
bool zero_operands(Arguments arguments) {
  std::vector<c10::Storage> unmaterialized;
  size_t nbytes = 0;
  const auto add = [&](const at::Tensor& tensor) {
    if (is_unmaterialized(tensor)) unmaterialized.push_back(tensor.storage()), nbytes += tensor.storage().nbytes();
    return false;
  };
  any_tensor(arguments, [&](const at::Tensor& tensor) { return std::ranges::any_of(dense_members(tensor), add); });
  if (nbytes > kMostZeroedBytes) return false;
  for (const c10::Storage& storage : unmaterialized) {
    const Pin pin = pin_storage(*storage.unsafeGetStorageImpl(), 0, storage.nbytes(), VRAM_WRITE);
    std::memset(storage.mutable_data(), 0, storage.nbytes());
  }
  return true;
}

// `compute` runs the op for real. Either way, the results replace the arguments on the stack.
void dry_run(const c10::OperatorHandle& op, const Plan& plan, Stack& stack, c10::function_ref<void(bool)> compute) {
  const Stack arguments = torch::jit::last(stack, plan.parameters.size()).vec();
  const bool is_dense =
      !any_tensor(arguments, [](const at::Tensor& t) { return !t.key_set().has(c10::DispatchKey::Dense); });
  const bool unmaterialized = any_tensor(
      arguments, [](const at::Tensor& t) { return std::ranges::any_of(dense_members(t), is_unmaterialized); });
  const bool is_placeholder = unmaterialized || any_tensor(arguments, has_placeholders);
  const auto finish = [&](bool may_give_up) {
    compute(may_give_up);
    if (!is_placeholder) return;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (plan.parameters[i].access != Access::read) for_each_tensor(arguments[i], note_placeholders);
    }
    for (const c10::IValue& result : torch::jit::last(stack, op.schema().returns().size()))
      for_each_tensor(result, note_placeholders);
  };
  // A mask may be small although the tensor that it came from is unmaterialized.
  const auto may_mask_unmaterialized = [](const at::Tensor& tensor) {
    return size_t(tensor.numel()) > largest_computed / 8 && has_placeholders(tensor);
  };
  const bool has_own_shapes =
      is_dense && is_placeholder &&
      (op.hasKernelForDispatchKey(kPlaceholderKey) ||
       (op.hasKernelForDispatchKey(kShapeKey) && any_tensor(arguments, may_mask_unmaterialized)));
  if (!unmaterialized && !has_own_shapes) {
    try {
      return finish(/*may_give_up=*/is_dense);
    } catch (const TooLarge&) {
    }
  }
  {
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(kAboveKernel);
    std::optional<Outcome> outcome;
    try {
      TORCH_CHECK_NOT_IMPLEMENTED(is_dense, "vgpu fit cannot skip ", op.operator_name(),
                                  " on sparse or nested tensors, and these are too large to compute: use --compute");
      outcome = predict(op, plan, arguments);
    } catch (const std::exception&) {
      if (!zero_operands(arguments)) throw;
    }
    if (outcome) return skip(op, plan, *outcome, stack);
  }
  finish(/*may_give_up=*/false);  // which raises the CPU's own error, if the arguments were the trouble
  if (unmaterialized) call_python("note_computed", op, arguments);
}

struct DryRun final : Observer {
  bool execute(const c10::OperatorHandle& op, const Plan& plan, Stack& stack,
               c10::function_ref<void(bool)> compute) override {
    dry_run(op, plan, stack, compute);
    return true;
  }
  void on_free(const void* address) override {
    std::lock_guard lock(tables_mutex);
    placeholder_blocks.erase(address);
  }
};

}  // namespace

bool is_unmaterialized(const at::Tensor& tensor) {
  return has_bytes(tensor) && tensor.storage().nbytes() > largest_computed;
}

Outcome predict_from_shapes(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments) {
  return predict(op, plan, arguments, /*may_use_values=*/false);
}

void make_empty_results(const c10::OperatorHandle& op, const Plan& plan, const Outcome& outcome, Stack& stack) {
  skip(op, plan, outcome, stack, /*fills=*/false);
}

bool has_placeholders(const at::Tensor& tensor) {
  if (!has_bytes(tensor)) return false;
  std::lock_guard lock(tables_mutex);
  return placeholder_storages.contains(tensor.storage().unsafeGetStorageImpl()) ||
         placeholder_blocks.contains(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

void mark_skipped(const at::Tensor& tensor, bool fill) {
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(kAboveKernel | c10::python_ks);
  if (fill) fill_with_placeholders(tensor);
  note_placeholders(tensor);
}

void set_dry_run_limit(size_t largest_computed_bytes) {
  static auto& observer = *new DryRun;
  largest_computed = largest_computed_bytes;
  set_observing(observer, largest_computed != SIZE_MAX);
  std::lock_guard lock(tables_mutex);
  if (largest_computed == SIZE_MAX) placeholder_blocks.clear();  // it would not hear of their end
}

}  // namespace vgpu
