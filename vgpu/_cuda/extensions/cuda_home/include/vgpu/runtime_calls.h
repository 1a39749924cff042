// The common calls of CUDA's runtime. Most are answered in Python: see _cuda/extensions/runtime/api.py.
// They have C++ linkage, so that none can be bound to NVIDIA's runtime, which torch's CUDA build has loaded.
#pragma once

#include <type_traits>

#include "runtime_types.h"

namespace vgpu {

template <class... Arguments>
cudaError_t ask(const char* function, Arguments... arguments) {
  const int64_t words[] = {(int64_t)arguments..., 0};
  return cudaError_t(call(function, words, sizeof...(arguments)));
}

template <class T>
const void* symbol_address(const T& symbol) {
  return (const void*)__builtin_addressof(symbol);
}

}  // namespace vgpu

inline cudaError_t cudaGetLastError() { return cudaError_t(vgpu::last_error(true)); }
inline cudaError_t cudaPeekAtLastError() { return cudaError_t(vgpu::last_error(false)); }
inline const char* cudaGetErrorString(cudaError_t code) { return vgpu::error_text(code, false); }
inline const char* cudaGetErrorName(cudaError_t code) { return vgpu::error_text(code, true); }
inline cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
inline cudaError_t cudaProfilerStart() { return cudaSuccess; }
inline cudaError_t cudaProfilerStop() { return cudaSuccess; }

// Devices

inline cudaError_t cudaGetDeviceCount(int* count) { return vgpu::ask("count_devices", count); }
inline cudaError_t cudaGetDevice(int* device) { return vgpu::ask("get_device", device); }
inline cudaError_t cudaSetDevice(int device) { return vgpu::ask("set_device", device); }
inline cudaError_t cudaDeviceSynchronize() { return vgpu::ask("synchronize_device"); }
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return vgpu::ask("memory_info", free, total); }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return vgpu::ask("device_attribute", value, attribute, device);
}
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return vgpu::ask("device_properties", properties, device);
}
inline cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return vgpu::ask("can_access_peer", can, device, peer);
}
inline cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) { return vgpu::ask("enable_peer_access", peer); }
inline cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache) { return cudaSuccess; }
inline cudaError_t cudaDeviceSetSharedMemConfig(cudaSharedMemConfig) { return cudaSuccess; }

// Memory

template <class T>
cudaError_t cudaMalloc(T** address, size_t nbytes) {
  return vgpu::ask("malloc", address, nbytes);
}
template <class T>
cudaError_t cudaMallocAsync(T** address, size_t nbytes, cudaStream_t stream) {
  return vgpu::ask("malloc", address, nbytes, stream);
}
template <class T>
cudaError_t cudaHostAlloc(T** address, size_t nbytes, unsigned) {
  return vgpu::ask("malloc_pinned", address, nbytes);
}
template <class T>
cudaError_t cudaMallocHost(T** address, size_t nbytes, unsigned flags = 0) {
  return cudaHostAlloc(address, nbytes, flags);
}
template <class T>
cudaError_t cudaMallocManaged(T** address, size_t nbytes, unsigned flags = cudaMemAttachGlobal) {
  return cudaHostAlloc(address, nbytes, flags);
}
template <class T>
cudaError_t cudaHostGetDevicePointer(T** address, void* host, unsigned) {
  return *address = (T*)host, cudaSuccess;
}
inline cudaError_t cudaFree(void* address) { return vgpu::ask("free", address); }
template <class... Rest>
cudaError_t cudaMemPrefetchAsync(const void*, size_t, Rest...) {
  return cudaSuccess;
}
inline cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }
inline cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) { return vgpu::ask("free", address, stream); }
inline cudaError_t cudaHostRegister(void* address, size_t nbytes, unsigned flags) {
  return vgpu::ask("register_host", address, nbytes, flags);
}
inline cudaError_t cudaHostUnregister(void* address) { return vgpu::ask("unregister_host", address); }
inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const cudaError_t error = vgpu::ask("locate", &attributes->type, &attributes->device, address);
  attributes->devicePointer = attributes->type == cudaMemoryTypeUnregistered ? nullptr : (void*)address;
  attributes->hostPointer = attributes->type == cudaMemoryTypeDevice ? nullptr : (void*)address;
  return error;
}

inline cudaError_t cudaMemcpy(void* target, const void* source, size_t nbytes, cudaMemcpyKind kind) {
  return vgpu::ask("copy", target, nbytes, source, nbytes, nbytes, 1, kind);
}
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t nbytes, cudaMemcpyKind kind,
                                   cudaStream_t stream = nullptr) {
  return vgpu::ask("copy", target, nbytes, source, nbytes, nbytes, 1, kind, stream);
}
inline cudaError_t cudaMemcpy2D(void* target, size_t target_pitch, const void* source, size_t source_pitch,
                                size_t width, size_t height, cudaMemcpyKind kind) {
  return vgpu::ask("copy", target, target_pitch, source, source_pitch, width, height, kind);
}
inline cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source, size_t source_pitch,
                                     size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream = nullptr) {
  return vgpu::ask("copy", target, target_pitch, source, source_pitch, width, height, kind, stream);
}
inline cudaError_t cudaMemcpyPeer(void* target, int, const void* source, int, size_t nbytes) {
  return cudaMemcpy(target, source, nbytes, cudaMemcpyDeviceToDevice);
}
inline cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t nbytes,
                                       cudaStream_t stream = nullptr) {
  return cudaMemcpyAsync(target, source, nbytes, cudaMemcpyDeviceToDevice, stream);
}
inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t nbytes, cudaStream_t stream = nullptr) {
  return vgpu::ask("fill", target, byte, nbytes, stream);
}
inline cudaError_t cudaMemset(void* target, int byte, size_t nbytes) { return cudaMemsetAsync(target, byte, nbytes); }

// A __device__ or __constant__ variable is an ordinary one of the library's.

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return *address = (void*)vgpu::symbol_address(symbol), cudaSuccess;
}
template <class T>
cudaError_t cudaGetSymbolSize(size_t* nbytes, const T& symbol) {
  return *nbytes = sizeof symbol, cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* source, size_t nbytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t stream = nullptr) {
  if (offset + nbytes > sizeof symbol) return vgpu::ask("fail", cudaErrorInvalidValue);
  return cudaMemcpyAsync((char*)vgpu::symbol_address(symbol) + offset, source, nbytes, kind, stream);
}
template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* target, const T& symbol, size_t nbytes, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t stream = nullptr) {
  if (offset + nbytes > sizeof symbol) return vgpu::ask("fail", cudaErrorInvalidValue);
  return cudaMemcpyAsync(target, (const char*)vgpu::symbol_address(symbol) + offset, nbytes, kind, stream);
}
template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* source, size_t nbytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  if (offset + nbytes > sizeof symbol) return vgpu::ask("fail", cudaErrorInvalidValue);
  return cudaMemcpy((char*)vgpu::symbol_address(symbol) + offset, source, nbytes, kind);
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* target, const T& symbol, size_t nbytes, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  if (offset + nbytes > sizeof symbol) return vgpu::ask("fail", cudaErrorInvalidValue);
  return cudaMemcpy(target, (const char*)vgpu::symbol_address(symbol) + offset, nbytes, kind);
}

// Streams and events

inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return vgpu::ask("create_stream", stream, flags, priority);
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return vgpu::ask("destroy_stream", stream); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return vgpu::ask("synchronize_stream", stream); }
inline cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
inline cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return vgpu::ask("stream_priority", priority, stream);
}
inline cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return vgpu::ask("is_capturing", status, stream);
}
inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned = 0) {
  return vgpu::ask("wait_for_event", stream, event);
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return vgpu::ask("create_event", event, flags);
}
inline cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned flags = 0) {
  return cudaEventCreateWithFlags(event, flags);
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return vgpu::ask("destroy_event", event); }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr) {
  return vgpu::ask("record_event", event, stream);
}
inline cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream = nullptr, unsigned = 0) {
  return cudaEventRecord(event, stream);
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t event) { return vgpu::ask("synchronize_event", event); }
inline cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return vgpu::ask("elapsed_time", milliseconds, start, end);
}

// Torch's headers name these in functions that few extensions call.
#define VGPU_REFUSED(name) __attribute__((error("vgpu does not support " #name))) cudaError_t name
VGPU_REFUSED(cudaIpcGetEventHandle)(cudaIpcEventHandle_t*, cudaEvent_t);
VGPU_REFUSED(cudaIpcOpenEventHandle)(cudaEvent_t*, cudaIpcEventHandle_t);
VGPU_REFUSED(cudaThreadExchangeStreamCaptureMode)(cudaStreamCaptureMode*);
VGPU_REFUSED(cudaStreamGetCaptureInfo)(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long* = nullptr,
                                       cudaGraph_t* = nullptr, ...);
VGPU_REFUSED(cudaStreamGetCaptureInfo_v2)(cudaStream_t, ...);
VGPU_REFUSED(cudaUserObjectCreate)(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned);
VGPU_REFUSED(cudaUserObjectRelease)(cudaUserObject_t, unsigned);
VGPU_REFUSED(cudaGraphRetainUserObject)(cudaGraph_t, cudaUserObject_t, unsigned, unsigned);
#undef VGPU_REFUSED

// Kernels

template <class Function>
cudaError_t cudaLaunchKernel(Function* kernel, dim3 grid, dim3 block, void** arguments, size_t shared = 0,
                             cudaStream_t stream = nullptr) {
  return cudaError_t(vgpu::launch_by_address((const void*)kernel, grid, block, arguments, shared, stream, false));
}
template <class Function>
cudaError_t cudaLaunchCooperativeKernel(Function* kernel, dim3 grid, dim3 block, void** arguments, size_t shared = 0,
                                        cudaStream_t stream = nullptr) {
  return cudaError_t(vgpu::launch_by_address((const void*)kernel, grid, block, arguments, shared, stream, true));
}
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... values) {
  return [&](Parameters... converted) {
    void* arguments[] = {(void*)&converted..., nullptr};
    return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                            config->stream);
  }(values...);
}

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  return vgpu::ask("allow_shared_memory", &vgpu::kernel_at((const void*)kernel), value);
}
template <class Function>
cudaError_t cudaFuncSetCacheConfig(Function*, cudaFuncCache) {
  return cudaSuccess;
}
template <class Function>
cudaError_t cudaFuncSetSharedMemConfig(Function*, cudaSharedMemConfig) {
  return cudaSuccess;
}

// A kernel's registers and static shared memory are not known, so these may give more than a card would.
template <class Function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, size_t shared) {
  return vgpu::ask("occupancy", blocks, threads, shared);
}
template <class Function>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* grid, int* threads, Function* kernel, size_t shared = 0,
                                               int limit = 0) {
  return vgpu::ask("best_occupancy", grid, threads, &vgpu::kernel_at((const void*)kernel), shared, limit);
}
