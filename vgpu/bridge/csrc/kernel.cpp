#include "kernel.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "aliases.h"
#include "forecast.h"
#include "runtime.h"
#include "scratch.h"
#include "values.h"

namespace vgpu {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

// Autograd and autocast have seen the op already, and must not see the ops that the CPU kernel calls.
constexpr c10::DispatchKeySet kAboveKernel =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

enum class Kind : uint8_t { plain, tensors, device, generator };

struct Parameter {
  Kind kind = Kind::plain;
  Access access = Access::read;
  bool any_device = false;
};

// What a kernel needs to know of its op's schema.
struct Plan {
  Plan(const c10::FunctionSchema& schema, c10::DispatchKey key, uint64_t any_device)
      : cpu_keys(c10::DispatchKeySet(key).remove_backend(c10::BackendComponent::PrivateUse1Bit) |
                 c10::DispatchKeySet(c10::BackendComponent::CPUBit)) {
    for (const c10::Argument& argument : schema.arguments()) {
      const c10::Type* type = argument.type().get();
      while (type->containedTypes().size() == 1) type = type->containedTypes()[0].get();  // optionals and lists
      Parameter parameter;
      if (type->kind() == c10::TypeKind::TensorType) parameter.kind = Kind::tensors;
      if (type->kind() == c10::TypeKind::DeviceObjType) parameter.kind = Kind::device;
      if (type->kind() == c10::TypeKind::GeneratorType) parameter.kind = Kind::generator;
      if (argument.alias_info() && argument.alias_info()->isWrite()) {
        parameter.access = argument.is_out() ? Access::out : Access::write;
      }
      parameter.any_device = any_device & 1;
      any_device >>= 1;
      parameters.push_back(parameter);
    }
  }

  Arguments arguments(const Stack& stack) const { return torch::jit::last(stack, parameters.size()); }

  c10::DispatchKeySet cpu_keys;
  std::vector<Parameter> parameters;
};

// An op runs where its first device operand is, or else where its `device` argument says.
OpScope enter(const Plan& plan, Arguments arguments) {
  const at::Tensor* first = nullptr;
  c10::DeviceIndex requested = -1;
  for (size_t i = 0; i < arguments.size() && !first; ++i) {
    if (plan.parameters[i].kind == Kind::tensors) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (!first && tensor.device().type() == kDevice) first = &tensor;
      });
    } else if (arguments[i].isDevice() && arguments[i].toDevice().type() == kDevice) {
      requested = arguments[i].toDevice().index();
    }
  }
  if (!first) return OpScope(resolve(requested), nullptr);
  return OpScope(first->device().index(), pool_of(*first->unsafeGetTensorImpl()));
}

// One run of a CPU kernel for the device.
class HostCall final : ScratchOwner {
 public:
  HostCall(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments)
      : op_(op), plan_(plan), arguments_(arguments), scope_(enter(plan, arguments)), device_(kDevice, this_thread.device) {
    pool = scope_.pool();
    if (!pool) {
      newest_ = newest_pool(device_.index());
      pool = newest_.get();
    }
    work_ = spare_workspace ? std::move(spare_workspace) : std::make_unique<Workspace>();
    work_->aliases.begin(pool, device_.index());
  }

  ~HostCall() {
    work_->stack.clear();
    work_->aliases.end();
    spare_workspace = std::move(work_);
  }

  // Appends the results to `results`.
  void run(c10::SmallVectorImpl<c10::IValue>& results) {
    Stack& stack = work_->stack;
    c10::impl::ExcludeDispatchKeyGuard below_autograd(kAboveKernel);
    ScratchScope plain_memory(nullptr);  // a custom op's kernel may be the caller
    for (size_t i = 0; i < arguments_.size(); ++i) stack.push_back(lend(i));
    {
      ScratchScope pool_memory(this);
      op_.redispatchBoxed(plan_.cpu_keys, &stack);
    }
    work_->aliases.write_back();
    for (c10::IValue& result : stack) results.push_back(adopt(std::move(result)));
  }

 private:
  struct Workspace {
    Aliases aliases;
    Stack stack;
  };
  static inline thread_local std::unique_ptr<Workspace> spare_workspace;

  c10::IValue lend(size_t position) {
    const c10::IValue& argument = arguments_[position];
    const Parameter& parameter = plan_.parameters[position];
    switch (parameter.kind) {
      case Kind::tensors:
        return map_tensors(argument, [&](const at::Tensor& tensor) {
          if (tensor.device() != device_) check_foreign(tensor, position);
          return tensor.is_cpu() ? tensor : work_->aliases.lend(tensor, parameter.access);
        });
      case Kind::device:
        return c10::Device(c10::kCPU);
      case Kind::generator:
        return engine_of(argument.isNone() ? default_generator(device_.index()) : argument.toGenerator());
      default:
        return argument;
    }
  }

  void check_foreign(const at::Tensor& tensor, size_t position) const {
    const Parameter& parameter = plan_.parameters[position];
    if (tensor.is_cpu() && tensor.dim() == 0 && parameter.access == Access::read) return;
    if (parameter.any_device && (tensor.is_cpu() || op_.operator_name().name == "aten::copy_")) return;
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ", device_,
                " and ", tensor.device(), "! (when checking argument ", op_.schema().arguments()[position].name(),
                " of ", op_.operator_name(), ")");
  }

  c10::IValue adopt(c10::IValue result) {
    if (result.isTensor()) {
      // The caller's own CPU tensor, as the target of a copy.
      if (arguments_.size() && plan_.parameters[0].any_device && result.isSameIdentity(arguments_[0])) return result;
      return work_->aliases.adopt(std::move(result).toTensor());
    }
    if (result.isTensorList()) {
      c10::List<at::Tensor> tensors = std::move(result).toTensorList();
      if (tensors.use_count() > 1) tensors = tensors.copy();
      for (size_t i = 0; i < tensors.size(); ++i) tensors.set(i, work_->aliases.adopt(tensors.extract(i)));
      return tensors;
    }
    return result;
  }

  bool is_temporary(size_t nbytes) override {
    if (!outputs_fit_) {
      if (allocates_only_its_output()) return false;
      vram_error error;
      const auto output_bytes = forecast_output_bytes(op_, arguments_);
      if (output_bytes && vram.check_room(pool, *output_bytes, &error)) return false;
      if (!output_bytes) return nbytes <= std::max<size_t>(64 << 20, 8 * work_->aliases.pinned_bytes());
      outputs_fit_ = true;
    }
    return true;
  }

  // The commonest way to run out. Settling it here spares importing torch's Python shape functions.
  bool allocates_only_its_output() const {
    bool one_float_dtype = true;
    std::optional<c10::ScalarType> dtype;
    for (const c10::IValue& argument : arguments_) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (tensor.dim() == 0) return;
        one_float_dtype &= tensor.is_floating_point() && dtype.value_or(tensor.scalar_type()) == tensor.scalar_type();
        dtype = tensor.scalar_type();
      });
    }
    return one_float_dtype && op_.hasTag(at::Tag::pointwise) && !op_.schema().is_mutable();
  }

  const c10::OperatorHandle& op_;
  const Plan& plan_;
  const Arguments arguments_;
  const OpScope scope_;
  const c10::Device device_;
  PoolRef newest_;
  std::unique_ptr<Workspace> work_;
  bool outputs_fit_ = false;
};

void run_on_host(const c10::OperatorHandle& op, const Plan& plan, Stack& stack) {
  c10::SmallVector<c10::IValue, 4> results;
  HostCall(op, plan, plan.arguments(stack)).run(results);
  torch::jit::drop(stack, plan.parameters.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

void run_on_device(const c10::OperatorHandle& op, const Plan& plan, Stack& stack) {
  const OpScope scope = enter(plan, plan.arguments(stack));
  op.redispatchBoxed(plan.cpu_keys, &stack);
}

struct RoutedKernel final : c10::OperatorKernel {
  RoutedKernel(Plan plan, Route route) : plan(std::move(plan)), run(route == Route::host ? run_on_host : run_on_device) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) { run(op, plan, *stack); }

  const Plan plan;
  void (*const run)(const c10::OperatorHandle&, const Plan&, Stack&);
};

void fallback(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(c10::DispatchKey::CPU), "Could not run '", op.operator_name(),
                              "' on vgpu, which runs an op's CPU kernel, because this op has none.");
  run_on_host(op, Plan(op.schema(), c10::DispatchKey::PrivateUse1, 0), *stack);
}

}  // namespace

void* pool_of(const c10::TensorImpl& tensor) {
  if (tensor.has_storage()) return pool_of(*tensor.unsafe_storage().unsafeGetStorageImpl());
  if (tensor.is_python_dispatch()) return nullptr;
  if (tensor.is_sparse()) return pool_of(*static_cast<const at::SparseTensorImpl&>(tensor).values().unsafeGetTensorImpl());
  if (!tensor.is_sparse_compressed()) return nullptr;
  return pool_of(*static_cast<const at::SparseCsrTensorImpl&>(tensor).values().unsafeGetTensorImpl());
}

torch::Library& library(const std::string& name_space, c10::DispatchKey key) {
  static auto& libraries = *new std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>;
  return libraries.try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, __FILE__, __LINE__).first->second;
}

void register_route(const char* name, const char* overload, c10::DispatchKey key, Route route, uint64_t any_device) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto kernel = std::make_unique<RoutedKernel>(Plan(op.schema(), key, any_device), route);
  library("aten", key).impl(c10::toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

void register_fallback() {
  library("_", c10::DispatchKey::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

}  // namespace vgpu
