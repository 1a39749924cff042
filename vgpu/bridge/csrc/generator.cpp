// Random numbers. A device's generator wraps a CPU one of its own, so a seed gives the CPU's numbers
// without advancing the CPU's generator.
#include <ATen/CPUGeneratorImpl.h>

#include "devices.h"
#include "runtime.h"

namespace vgpu {
namespace {

at::Generator* const default_generators = new at::Generator[kMaxDevices];

struct DeviceGenerator final : c10::GeneratorImpl {
  // With the CPU's dispatch key, it does not draw an op on CPU tensors here, and torch refuses it by name.
  DeviceGenerator(c10::DeviceIndex index, at::Generator cpu)
      : GeneratorImpl({kDevice, index}, c10::DispatchKeySet(c10::DispatchKey::CPU)), engine(std::move(cpu)) {}

  void set_current_seed(uint64_t seed) override {
    std::lock_guard lock(engine.mutex());
    engine.set_current_seed(seed);
  }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override {
    std::lock_guard lock(engine.mutex());
    return engine.seed();
  }
  void set_state(const c10::TensorImpl& state) override {
    std::lock_guard lock(engine.mutex());
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    std::lock_guard lock(engine.mutex());
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  // Pickling a generator reads and restores the offset.
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK_NOT_IMPLEMENTED(offset == 0, "this generator has no offset: use get_state() and set_state()");
  }
  GeneratorImpl* clone_impl() const override {
    std::lock_guard lock(engine.mutex());
    return new DeviceGenerator(device_.index(), engine.clone());
  }

  mutable at::Generator engine;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<DeviceGenerator>(resolve(index), at::detail::createCPUGenerator());
}

void set_default_generator(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

const at::Generator& default_generator(c10::DeviceIndex index) { return default_generators[resolve(index)]; }

const at::Generator& engine_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kDevice, "Expected a '", kDevice, "' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->engine;
}

}  // namespace vgpu
