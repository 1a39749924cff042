// Where torch looks up the accelerator's parts.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "core/install.h"
#include "memory/allocator.h"
#include "memory/host_allocator.h"
#include "runtime/generator.h"
#include "runtime/streams.h"

namespace vgpu {
namespace {

template <typename Interface>
struct Hooks : Interface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }

  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return this_thread.device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(this_thread.device, resolve(index));
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(index); }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return host_allocator(); }
};

struct OutsideHooks final : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(*storage.unsafeGetStorageImpl(), nbytes);
  }
};

// It keeps the defaults that deny cuDNN, so that torch's composites pick the ops that the CPU has too.
struct CardHooks final : Hooks<at::CUDAHooksInterface> {
  void init() const override { TORCH_CHECK(device_count() > 0, "No CUDA GPUs are available"); }
  bool hasCUDA() const override { return isAvailable(); }
  bool hasCUDART() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  bool hasMAGMA() const override { return true; }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return "  - CUDA devices are virtual (vgpu)\n"; }

  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return this_thread.device; }
  c10::Device getDeviceFromPtr(void*) const override { return {device_type, this_thread.device}; }
  void deviceSynchronize(c10::DeviceIndex index) const override { synchronize_device(index); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }

  // The CPU's FFT keeps no plans.
  int64_t cuFFTGetPlanCacheMaxSize(c10::DeviceIndex index) const override { return plan_limits[resolve(index)]; }
  void cuFFTSetPlanCacheMaxSize(c10::DeviceIndex index, int64_t size) const override {
    TORCH_CHECK(size >= 0, "cuFFT plan cache size must be non-negative, but got ", size);
    plan_limits[resolve(index)] = size;
  }
  int64_t cuFFTGetPlanCacheSize(c10::DeviceIndex) const override { return 0; }
  void cuFFTClearPlanCache(c10::DeviceIndex) const override {}

  mutable std::vector<int64_t> plan_limits = std::vector<int64_t>(kMaxDevices, 4096);
};

// The profiler's way to time a card and to mark ranges. A card's times are the host's.
struct ProfilerHooks final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* device, Event* event, int64_t* host_nanoseconds) const override {
    if (device) *device = this_thread.device;
    if (host_nanoseconds) *host_nanoseconds = c10::getTime();
    *event = std::make_shared<int64_t>(c10::getTime());
  }
  float elapsed(const Event* start, const Event* end) const override {
    return (*static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get())) / 1e3f;
  }
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int index = 0; index < device_count(); ++index) visit(index);
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void synchronize() const override {}
};

}  // namespace

void install_hooks() {
  if (!is_cuda()) return at::RegisterPrivateUse1HooksInterface(new OutsideHooks);
  torch::profiler::impl::registerCUDAMethods(new ProfilerHooks);
  const auto make = [](at::CUDAHooksArgs) { return std::unique_ptr<at::CUDAHooksInterface>(new CardHooks); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make, c10::REGISTRY_PREFERRED);
  TORCH_CHECK(dynamic_cast<const CardHooks*>(&at::detail::getCUDAHooks()),
              "torch has already looked for CUDA devices: start the program with `vgpu run`");
}

}  // namespace vgpu
