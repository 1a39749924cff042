#include "dispatch/launch.h"

#include "core/extent.h"
#include "core/ivalues.h"
#include "host/aliases.h"

namespace vgpu {
namespace {

// Only those on the device.
void add_ranges(const c10::IValue& value, std::vector<Range>& ranges) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    for (const at::Tensor& member : dense_members(tensor)) {
      if (member.device().type() != device_type || !member.has_storage() || member._is_zerotensor()) continue;
      const char* start = static_cast<const char*>(member.storage().data());
      Range range{start, member.storage().nbytes()};
      if (!member.is_nested()) {
        const Extent extent(*member.unsafeGetTensorImpl());
        range = {start + extent.begin, extent.end - extent.begin};
      }
      if (range.nbytes) ranges.push_back(range);
    }
  });
}

void drop_repeats(std::vector<Range>& ranges) {
  const auto key = [](const Range& range) { return std::pair(range.address, range.nbytes); };
  std::ranges::sort(ranges, {}, key);
  ranges.erase(std::ranges::unique(ranges, {}, key).begin(), ranges.end());
}

// A norm updates its running statistics, though the older ones' schemas do not say so.
bool updates_statistics(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const std::string_view name = schema.name();
  if (!name.starts_with("aten::") || name.find("backward") != name.npos || name.find("_no_") != name.npos ||
      name.ends_with("_functional"))
    return false;
  const auto training = schema.argumentIndexWithName("training");
  return !training || (arguments[*training].isBool() && arguments[*training].toBool());
}

void add_operands(Launch& launch, const Plan& plan, bool only_written) {
  const c10::FunctionSchema& schema = launch.op->schema();
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    const bool is_statistic = name == "running_mean" || name == "running_var";
    if (plan.parameters[i].access != Access::read || (is_statistic && updates_statistics(schema, launch.arguments))) {
      add_ranges(launch.arguments[i], launch.writes);
    } else if (!only_written) {
      add_ranges(launch.arguments[i], launch.reads);
    }
  }
}

struct CallbackObserver final : Observer {
  bool wants_launches() const override { return true; }
  void after(const Launch& launch) override {
    const LaunchCallback function = callback;
    if (!function) return;
    function(launch.name.c_str(), launch.device, launch.stream, launch.reads.data(), launch.reads.size(),
             launch.writes.data(), launch.writes.size());
  }

  std::atomic<LaunchCallback> callback;
};

}  // namespace

void run_as_launch(const c10::OperatorHandle& op, const Plan& plan, c10::DeviceIndex device, torch::jit::Stack& stack,
                   c10::function_ref<void()> body) {
  if (!reports_launches()) return body();
  const torch::jit::Stack arguments = torch::jit::last(stack, plan.parameters.size()).vec();
  Launch launch{c10::toString(op.operator_name()), &op, arguments, device, current_stream(device), {}, {}};
  add_operands(launch, plan, /*only_written=*/false);
  drop_repeats(launch.reads), drop_repeats(launch.writes);
  report_launch(launch, [&] {
    body();
    launch.writes.clear();
    add_operands(launch, plan, /*only_written=*/true);
    for (const c10::IValue& result : torch::jit::last(stack, op.schema().returns().size()))
      add_ranges(result, launch.writes);
    drop_repeats(launch.writes);
  });
}

void set_launch_callback(LaunchCallback callback) {
  static auto& observer = *new CallbackObserver;
  observer.callback = callback;
  set_observing(observer, callback);
}

}  // namespace vgpu
