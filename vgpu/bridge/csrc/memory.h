// Device memory: torch storages whose bytes are vram blocks.
#pragma once

#include <c10/core/StorageImpl.h>

#include "devices.h"

namespace vgpu {

// Under `vgpu fit`, the bytes of a larger storage are never touched. See shapes.h.
inline size_t largest_computed = SIZE_MAX;

c10::Allocator* device_allocator();

// Every device storage owns a block, even an empty one, so that it knows its pool.
inline void* block_of(const c10::StorageImpl& storage) {
  return storage.data_ptr().get_deleter() == vram.free ? storage.data_ptr().get_context() : nullptr;
}

inline void* pool_of(const c10::StorageImpl& storage) {
  void* block = block_of(storage);
  return block ? vram.pool_of(block) : nullptr;
}

inline c10::DataPtr own_block(void* block, c10::DeviceIndex index) {
  return {vram.address(block), block, vram.free, c10::Device(device_type, index)};
}

c10::DataPtr allocate_in(void* pool, c10::DeviceIndex index, size_t nbytes);
// A new block that holds a copy of host bytes.
c10::DataPtr copy_into(void* pool, c10::DeviceIndex index, const void* source, size_t nbytes);
void record_stream(const c10::DataPtr& data, c10::Stream stream);
void resize_storage(c10::StorageImpl& storage, size_t nbytes);

// Loading and saving pass each tensor through a CPU buffer. glibc often fails to reuse such aligned buffers, and
// its heap grows toward the size of the model. So while a pool is spilling, transfers make it hand memory back.
void note_transfer(void* pool, size_t nbytes);

// Holds part of a block in RAM.
class Pin {
 public:
  Pin(void* block, size_t offset, size_t nbytes, int mode) : block_(block), offset_(offset), nbytes_(nbytes) {
    vram_error error;
    if (vram.pin(block, offset, nbytes, mode, &error)) raise(error);
  }
  Pin(Pin&& other) noexcept
      : block_(std::exchange(other.block_, nullptr)), offset_(other.offset_), nbytes_(other.nbytes_) {}
  ~Pin() {
    if (block_) release(/*trim=*/true);
  }

  void* pool() const { return vram.pool_of(block_); }
  void release(bool trim) { vram.unpin(std::exchange(block_, nullptr), offset_, nbytes_, trim); }

 private:
  void* block_;
  size_t offset_, nbytes_;
};

Pin pin_storage(const c10::StorageImpl& storage, size_t begin, size_t end, int mode);

}  // namespace vgpu
