// In place of c10/cuda/CUDACachingAllocator.h: the part of it that extensions use, on vgpu's allocator.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

namespace c10::cuda {
using c10::CaptureId_t, c10::MempoolId_t;
}

namespace c10::cuda::CUDACachingAllocator {

inline void* raw_alloc_with_stream(size_t nbytes, cudaStream_t stream) {
  void* address = nullptr;
  C10_CUDA_CHECK(cudaMallocAsync(&address, nbytes, stream));
  return address;
}
inline void* raw_alloc(size_t nbytes) { return raw_alloc_with_stream(nbytes, getCurrentCUDAStream()); }
inline void raw_delete(void* address) { C10_CUDA_CHECK(cudaFreeAsync(address, getCurrentCUDAStream())); }

inline void recordStream(const DataPtr& data, CUDAStream stream) {
  c10::impl::getDeviceGuardImpl(kCUDA)->recordDataPtrOnStream(data, stream);
}

inline void emptyCache() { C10_CUDA_CHECK(vgpu::ask("empty_cache")); }

inline Allocator* get() { return GetAllocator(kCUDA); }

}  // namespace c10::cuda::CUDACachingAllocator
