// The way to vram: its C table, and its errors as torch's exceptions.
#pragma once

#include <c10/util/Exception.h>
#include <vram.h>

#include <utility>

namespace vgpu {

inline vram_api vram;  // filled in when the bridge is installed

[[noreturn]] inline void raise(const vram_error& error) {
  TORCH_CHECK_WITH(OutOfMemoryError, error.kind != VRAM_OUT_OF_MEMORY, error.text);
  TORCH_CHECK(false, error.text);
}

[[noreturn]] inline void raise_cuda_error(int code, const std::string& text) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + text);
}

// Keeps a pool alive.
class PoolRef {
 public:
  explicit PoolRef(void* pool = nullptr) : pool_(pool) {
    if (pool_) vram.retain(pool_);
  }
  PoolRef(PoolRef&& other) noexcept : pool_(std::exchange(other.pool_, nullptr)) {}
  PoolRef& operator=(PoolRef&& other) noexcept {
    std::swap(pool_, other.pool_);
    return *this;
  }
  ~PoolRef() {
    if (pool_) vram.release(pool_);
  }
  void* get() const { return pool_; }

 private:
  void* pool_;
};

}  // namespace vgpu
