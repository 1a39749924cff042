#include "devices.h"

#include <atomic>

namespace vgpu {
namespace {

std::atomic<c10::DeviceIndex> bound_devices;
PoolRef* const newest_pools = new PoolRef[kMaxDevices];  // never destroyed: threads may outlive main

}  // namespace

c10::DeviceIndex device_count() { return bound_devices; }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index == -1) return this_thread.device;
  TORCH_CHECK(index >= 0 && index < device_count(), "invalid device ordinal: ", c10::DeviceTypeName(kDevice, true), ":",
              +index, " does not exist (the device count is ", +device_count(), "). VGPUDevice(device_index=", +index,
              ") makes it.");
  return index;
}

void bind(c10::DeviceIndex index, void* pool) {
  TORCH_INTERNAL_ASSERT(index >= 0 && index <= device_count() && index < kMaxDevices);
  PoolRef swapped(pool);
  std::lock_guard lock(tables_mutex);
  std::swap(newest_pools[index], swapped);
  if (index == bound_devices) ++bound_devices;
}

PoolRef newest_pool(c10::DeviceIndex index) {
  index = resolve(index);
  std::lock_guard lock(tables_mutex);
  return PoolRef(newest_pools[index].get());
}

PoolRef pool_for(c10::DeviceIndex index) {
  const Placement& placement = this_thread.placement;
  return placement.index == index ? PoolRef(placement.pool) : newest_pool(index);
}

}  // namespace vgpu
