// The few ops that the device does itself: those that make or resize storage, and the commonest views.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>

#include "card/attention.h"
#include "dispatch/kernel.h"
#include "memory/allocator.h"

namespace vgpu {
namespace {

using std::optional;

c10::DispatchKeySet dense_keys() { return c10::DispatchKeySet(key_of(c10::DispatchKey::Dense)); }

bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory();
}

OpScope enter_factory(optional<c10::Device> device, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return OpScope(resolve(device ? device->index() : -1), nullptr);
}

at::Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pin_memory, optional<c10::MemoryFormat> format) {
  const OpScope scope = enter_factory(device, pin_memory);
  at::Tensor tensor =
      at::detail::empty_generic(size, device_allocator(), dense_keys(), c10::dtype_or_default(dtype), format);
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<c10::ScalarType> dtype,
                         optional<c10::Layout>, optional<c10::Device> device, optional<bool> pin_memory) {
  const OpScope scope = enter_factory(device, pin_memory);
  at::Tensor tensor =
      at::detail::empty_strided_generic(size, stride, device_allocator(), dense_keys(), c10::dtype_or_default(dtype));
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

// Autograd's tensor of zeros, which has a size but no memory.
at::Tensor zero_tensor(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                       optional<c10::Device> device, optional<bool> pin_memory) {
  at::detail::check_size_nonnegative(size);
  const at::Tensor nothing = empty({0}, dtype, layout, device, pin_memory, std::nullopt);
  const auto keys = dense_keys() | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(nothing.storage()), keys, nothing.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  tensor.storage().set_nbytes(tensor.nbytes());  // views check their bounds against it
  return tensor;
}

// The CPU's kernels would grow a storage with an unpinned memcpy, so it is grown before they are called.
// Like them, this leaves it alone if `self` keeps its shape, even when it is too small, as for an expanded tensor.
void grow(const at::Tensor& self, const c10::Storage& storage, c10::IntArrayRef size, c10::IntArrayRef stride,
          int64_t offset) {
  if (self.sizes() == size && (!stride.data() || self.strides() == stride)) return;
  if (stride.data() && stride.size() != size.size()) return;  // torch refuses it
  const size_t itemsize = self.itemsize();
  if (std::any_of(size.begin(), size.end(), [](int64_t length) { return length <= 0; })) return;
  const size_t nbytes = stride.data() ? at::detail::computeStorageNbytes(size, stride, itemsize, offset)
                                      : at::detail::computeStorageNbytesContiguous(size, itemsize, offset);
  if (nbytes > storage.nbytes()) resize_storage(*storage.unsafeGetStorageImpl(), nbytes);
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef size, optional<c10::MemoryFormat> format) {
  const size_t old_nbytes = self.storage().nbytes();
  grow(self, self.storage(), size, {}, self.storage_offset());
  at::native::resize_(self, size, format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_nbytes);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  if (storage.device() == self.device() && offset >= 0) grow(self, storage, size, stride, offset);
  return at::native::set_storage_cpu_(self, std::move(storage), offset, size, stride);
}

at::Tensor& set_empty(at::Tensor& self) {
  const OpScope scope(self.device().index(), pool_of(*self.unsafeGetTensorImpl()));
  const c10::Storage storage(c10::Storage::use_byte_size_t(), 0, device_allocator(), /*resizable=*/true);
  return at::native::set_storage_cpu_(self, storage, 0, {0}, {});
}

void resize_bytes(c10::Storage storage, int64_t nbytes) {
  TORCH_CHECK(nbytes >= 0, "Requested storage size (", nbytes, ") cannot be represented as a size_t");
  resize_storage(*storage.unsafeGetStorageImpl(), nbytes);
}

void record_tensor(at::Tensor& self, c10::Stream stream) { record_stream(self.storage().data_ptr(), stream); }

// Lets `parameter.data = ...` cross to and from the device, which is how Module.to keeps parameters tied.
// Torch's own answer lists the device types that may do so, and leaves this one out.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.device().type() == device_type) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

}  // namespace

void register_storage_ops() {
  registrations("aten", key_of(c10::DispatchKey::Dense))
      .impl("empty.memory_format", TORCH_FN(empty))
      .impl("empty_strided", TORCH_FN(empty_strided))
      .impl("_efficientzerotensor", TORCH_FN(zero_tensor))
      .impl("resize_", TORCH_FN(resize_))
      .impl("set_", TORCH_FN(set_empty))
      .impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage))
      .impl("record_stream", TORCH_FN(record_tensor))
      .impl("view", TORCH_FN(at::native::view))
      .impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl))
      .impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  if (is_cuda()) {
    static auto& own_ops = *new torch::Library(torch::Library::DEF, "_vgpu", std::nullopt, __FILE__, __LINE__);
    own_ops.def("call_back(str what, str name, str overload, Any[] arguments) -> int[]?");
    own_ops.def("resize_storage(Storage storage, int nbytes) -> ()", TORCH_FN(resize_bytes));
    return at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_card_attention);
  }
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::SparsePrivateUse1,
                         c10::DispatchKey::SparseCsrPrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    registrations("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  }
  // Without this, attention takes the path that is quadratic in memory, and gives other values than the CPU's.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
}

}  // namespace vgpu
