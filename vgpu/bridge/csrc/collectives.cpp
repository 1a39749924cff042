#include "collectives.h"

#include <c10/util/Registry.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

// From reducer_timer.hpp, which takes seconds to compile. A Timer is only passed along here.
namespace c10d {
class Timer {
 public:
  virtual ~Timer() = 0;
};
TORCH_API c10::Registry<c10::DeviceType, std::unique_ptr<Timer>, c10::Device>* TimerRegistry();
}  // namespace c10d

namespace vgpu {
namespace {

#if TORCH_VERSION_MINOR >= 13
using PreMulSum = c10d::PreMulSumSupplement;
#else
using PreMulSum = c10d::NCCLPreMulSumSupplement;
#endif
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// A collective that Python runs. Its results are the caller's own device tensors.
struct CardWork final : c10d::Work {
  CardWork(std::vector<at::Tensor> results, c10d::OpType type, int source)
      : Work(-1, type), results(std::move(results)), source(source) {}

  std::vector<at::Tensor> result() override { return results; }
  int sourceRank() const override { return source; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return outcome; }
  void blockCurrentStream() override { wait(); }

  void end(std::exception_ptr error) {
    finish(error);
    error ? future->setError(error) : future->markCompleted(results);
    outcome->markCompleted(static_cast<int64_t>(error ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
  }

  const std::vector<at::Tensor> results;
  int source;
  const c10::intrusive_ptr<c10::ivalue::Future> future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  const c10::intrusive_ptr<c10::ivalue::Future> outcome = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
};

WorkPointer begin_work(std::vector<at::Tensor> results, int64_t type) {
  return c10::make_intrusive<CardWork>(std::move(results), static_cast<c10d::OpType>(type), -1);
}

void end_work(const WorkPointer& work, std::optional<std::string> error, int64_t source) {
  auto& ours = static_cast<CardWork&>(*work);
  ours.source = source;
  ours.end(error ? std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, *error)) : nullptr);
}

// Python cannot open a boxed ReduceOp. Returns its kind, and PREMUL_SUM's factor as a number or a tensor.
std::tuple<int64_t, double, std::optional<at::Tensor>> read_reduction(const c10::intrusive_ptr<c10d::ReduceOp>& op) {
  const auto* extra = static_cast<const PreMulSum*>(op->supplement_.get());
  if (!extra) return {op->op_, 1.0, std::nullopt};
  if (!extra->tensor_factor.defined()) return {op->op_, extra->double_factor, std::nullopt};
  return {op->op_, 1.0, extra->tensor_factor};
}

}  // namespace

void register_collectives() {
  static auto& ops = *new torch::Library(torch::Library::FRAGMENT, "_vgpu", std::nullopt, __FILE__, __LINE__);
  ops.def("begin_work", TORCH_FN(begin_work));
  ops.def("end_work", TORCH_FN(end_work));
  ops.def("read_reduction", TORCH_FN(read_reduction));
  // DDP times its steps, and torch's timer for CUDA would ask the driver for events.
  const auto host_timer = [](c10::Device) { return c10d::TimerRegistry()->Create(c10::kCPU, c10::Device(c10::kCPU)); };
  c10d::TimerRegistry()->Register(c10::kCUDA, host_timer, c10::REGISTRY_PREFERRED);
}

}  // namespace vgpu
