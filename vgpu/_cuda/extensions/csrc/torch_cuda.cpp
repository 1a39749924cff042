// In place of libc10_cuda and libtorch_cuda: the functions of theirs that extensions call, on vgpu's device.
#include <ATen/core/TensorBase.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/headeronly/version.h>

#include <ATen/cuda/detail/IndexUtils.cuh>
#include <algorithm>
#include <map>

#include "bridge.h"

namespace {

const c10::impl::DeviceGuardImplInterface& guard() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }
c10::Device card(c10::DeviceIndex index) { return index < 0 ? guard().getDevice() : c10::Device(c10::kCUDA, index); }

}  // namespace

namespace c10::cuda {

DeviceIndex device_count() noexcept { return guard().deviceCount(); }
DeviceIndex device_count_ensure_non_zero() {
  TORCH_CHECK(device_count(), "No CUDA GPUs are available");
  return device_count();
}
DeviceIndex current_device() { return guard().getDevice().index(); }
void set_device(DeviceIndex index, bool) { guard().setDevice(card(index)); }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
void warn_or_error_on_sync() {}  // cudaStreamSynchronize does that here
bool hasPrimaryContext(DeviceIndex) { return true; }

cudaError_t GetDeviceCount(int* count) { return *count = device_count(), cudaSuccess; }
cudaError_t GetDevice(DeviceIndex* index) { return *index = current_device(), cudaSuccess; }
cudaError_t SetDevice(DeviceIndex index, bool) {
  return index >= 0 && index < device_count() ? (set_device(index), cudaSuccess) : cudaSetDevice(index);
}
cudaError_t MaybeSetDevice(DeviceIndex index) { return SetDevice(index); }
DeviceIndex ExchangeDevice(DeviceIndex index) { return guard().exchangeDevice(card(index)).index(); }
DeviceIndex MaybeExchangeDevice(DeviceIndex index) { return ExchangeDevice(index); }
void SetTargetDevice() {}

// A stream's handle is its number.
cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id()); }
bool CUDAStream::query() const { return guard().queryStream(unwrap()); }
void CUDAStream::synchronize() const {
  const DeviceGuard on_its_card(device());
  C10_CUDA_CHECK(cudaStreamSynchronize(stream()));
}

CUDAStream getCurrentCUDAStream(DeviceIndex index) { return CUDAStream(guard().getStream(card(index))); }
CUDAStream getDefaultCUDAStream(DeviceIndex index) { return CUDAStream(guard().getDefaultStream(card(index))); }
CUDAStream getStreamFromPool(int priority, DeviceIndex index) {
  return CUDAStream(guard().getNewStream(card(index), priority));
}
CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex index) {
  return CUDAStream(guard().getStreamFromGlobalPool(card(index), is_urgent));
}
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex index) {
  return CUDAStream(Stream(Stream::UNSAFE, card(index), reinterpret_cast<StreamId>(stream)));
}
void setCurrentCUDAStream(CUDAStream stream) { guard().exchangeStream(stream.unwrap()); }
std::ostream& operator<<(std::ostream& out, const CUDAStream& stream) { return out << stream.unwrap(); }

#if TORCH_VERSION_MINOR >= 14
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}  // of the driver's log, and there is no driver
void c10_cuda_check_implementation(int32_t code, const char*, const char*, uint32_t, bool, CUDAErrorLogCapture*) {
#else
void c10_cuda_check_implementation(int32_t code, const char*, const char*, uint32_t, bool) {
#endif
  if (!code) return;
  cudaGetLastError();
  vgpu::ask("raise_error", code);
}

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex index) {
  static thread_local std::map<c10::DeviceIndex, cudaDeviceProp> known;
  const auto [entry, is_new] = known.try_emplace(card(index).index());
  if (const cudaError_t code = is_new ? cudaGetDeviceProperties(&entry->second, entry->first) : cudaSuccess) {
    known.erase(entry);
    C10_CUDA_CHECK(code);
  }
  return &entry->second;
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }
int warp_size() { return 32; }
c10::Allocator* getCUDADeviceAllocator() { return c10::GetAllocator(c10::kCUDA); }

bool canDeviceAccessPeer(c10::DeviceIndex index, c10::DeviceIndex peer) {
  int can = 0;
  C10_CUDA_CHECK(cudaDeviceCanAccessPeer(&can, card(index).index(), peer));
  return can;
}

// False only if each dimension, in the order of the strides, steps past all of the one before.
bool detail::maybeOverlappingIndices(const TensorBase& tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) axes.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach = stride * (size - 1);
  }
  return false;
}

}  // namespace at::cuda

// For extensions on torch's stable interface.
EXPORT int32_t aoti_torch_get_current_cuda_stream(int32_t index, void** stream) {
  return *stream = c10::cuda::getCurrentCUDAStream(index).stream(), 0;
}

EXPORT int32_t torch_c10_cuda_check_msg(int32_t code, const char*, const char*, uint32_t, bool, char** message) {
  const std::string text = std::string("CUDA error: ") + cudaGetErrorString(cudaError_t(code));
  *message = code ? (cudaGetLastError(), strdup(text.c_str())) : nullptr;
  return 0;
}

EXPORT void torch_c10_cuda_free_error_msg(char* message) { std::free(message); }
