// Page-locked host memory, as torch's `pin_memory` asks for. Here it is ordinary memory that is counted.
#pragma once

#include "core/region.h"

namespace at {
struct HostAllocator;
}

namespace vgpu {

at::HostAllocator* host_allocator();
void limit_pinned_cache(size_t largest_rounded, size_t largest_cached);
// No bytes means that the memory is pinned no longer.
void set_pinned(const void* address, size_t nbytes);
// The whole pinned range that holds this byte, or else a range of no bytes.
Range find_pinned(const void* address);
inline bool is_pinned(const void* address) { return find_pinned(address).nbytes; }

}  // namespace vgpu
