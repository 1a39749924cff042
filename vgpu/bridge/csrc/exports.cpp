// What Python calls, through ctypes, so that one build serves every Python version.
// A function that can fail returns null, or the text of its error.
#include <pthread.h>

#include "devices.h"
#include "kernel.h"
#include "runtime.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace vgpu {
namespace {

template <typename Body>
const char* caught(Body&& body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

thread_local std::vector<std::pair<Placement, PoolRef>> outer_placements;

}  // namespace

EXPORT const char* vgpu_install(const vram_api* api) {
  return caught([&] {
    vram = *api;
    const auto lock = [] { tables_mutex.lock(), scratch_lock.lock(); };
    const auto unlock = [] { scratch_lock.unlock(), tables_mutex.unlock(); };
    pthread_atfork(lock, unlock, unlock);
    install_guard();
    install_hooks();
    install_allocator();
    install_scratch_allocator();
    register_native_kernels();
    register_fallback();
    register_autocast();
  });
}

EXPORT const char* vgpu_route(const char* name, const char* overload, const char* key, int route, uint64_t any_device) {
  return caught(
      [&] { register_route(name, overload, c10::parseDispatchKey(key), static_cast<Route>(route), any_device); });
}

EXPORT const char* vgpu_bind(int index, void* pool) {
  return caught([&] { bind(index, pool); });
}

EXPORT void vgpu_set_default_generator(c10::GeneratorImpl* generator) { set_default_generator(generator); }

EXPORT void* vgpu_pool_of(const c10::TensorImpl* tensor) { return pool_of(*tensor); }

EXPORT void vgpu_push_placement(void* pool, int index, bool forced) {
  outer_placements.emplace_back(this_thread.placement, PoolRef(pool));
  this_thread.placement = {pool, static_cast<c10::DeviceIndex>(index), forced};
}

EXPORT void vgpu_pop_placement() {
  this_thread.placement = outer_placements.back().first;
  outer_placements.pop_back();
}

}  // namespace vgpu
