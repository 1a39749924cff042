// The way to vram: its C table, and its errors as torch's exceptions.
#pragma once

#include <c10/util/Exception.h>
#include <vram.h>

#include <utility>

namespace vgpu {

inline vram_api vram;  // filled in when the bridge is installed

[[noreturn]] inline void raise_cuda_error(int code, const std::string& text) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + text);
}

// Whether the program has turned CUDA's caching allocator off, and so gets the driver's error for a full card.
inline bool bypasses_cache;

[[noreturn]] inline void raise(const vram_error& error) {
  if (error.kind == VRAM_OUT_OF_MEMORY && bypasses_cache) raise_cuda_error(2, "out of memory");
  TORCH_CHECK_WITH(OutOfMemoryError, error.kind != VRAM_OUT_OF_MEMORY, error.text);
  TORCH_CHECK(false, error.text);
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
