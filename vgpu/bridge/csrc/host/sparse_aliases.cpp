// Sparse and nested tensors cross to the CPU and back as new shells around their dense members.
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "host/aliases.h"

namespace vgpu {
namespace {

template <typename Impl>
Impl& impl_as(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

// All that makes up a sparse tensor, apart from the tensor itself.
struct SparseParts {
  explicit SparseParts(const at::Tensor& tensor) : sizes(tensor.sizes().vec()), layout(tensor.layout()) {
    if (layout == c10::kSparse) {
      auto& coo = impl_as<at::SparseTensorImpl>(tensor);
      members = {coo.indices(), coo.values()};
      sparse_dim = coo.sparse_dim();
      coalesced = coo.coalesced();
    } else {
      auto& compressed = impl_as<at::SparseCsrTensorImpl>(tensor);
      members = {compressed.compressed_indices(), compressed.plain_indices(), compressed.values()};
    }
  }

  void assign_to(const at::Tensor& tensor) const {
    if (layout == c10::kSparse) {
      auto& coo = impl_as<at::SparseTensorImpl>(tensor);
      coo.raw_resize_(sparse_dim, sizes.size() - sparse_dim, sizes);
      coo.set_indices_and_values_unsafe(members[0], members[1]);
      coo.set_coalesced(coalesced);
    } else {
      auto& compressed = impl_as<at::SparseCsrTensorImpl>(tensor);
      compressed.set_layout(layout);
      compressed.set_member_tensors(members[0], members[1], members[2], c10::IntArrayRef(sizes));
    }
  }

  at::Tensor build() const {
    const at::Tensor& values = members.back();
    const auto keys = c10::DispatchKeySet(c10::computeDispatchKey(values.scalar_type(), layout, values.device()));
    at::Tensor tensor = layout == c10::kSparse ? at::detail::make_tensor<at::SparseTensorImpl>(keys, values.dtype())
                                               : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                                     keys, values.device(), layout, values.dtype());
    assign_to(tensor);
    return tensor;
  }

  std::vector<at::Tensor> members;
  std::vector<int64_t> sizes;
  c10::Layout layout;
  int64_t sparse_dim = 0;
  bool coalesced = false;
};

// A nested tensor's sizes, strides and offsets are CPU tensors on every device. They are cloned because
// those that a kernel made are scratch, and would stay pinned in the pool.
at::Tensor nested_over(c10::Storage storage, const at::Tensor& like) {
  const auto& nested = impl_as<at::native::NestedTensorImpl>(like);
  const c10::DispatchKeySet keys(key_of(c10::DispatchKey::NestedTensor, storage.device_type()));
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      std::move(storage), keys | c10::DispatchKeySet(c10::DispatchKey::AutogradNestedTensor), like.dtype(),
      nested.get_nested_sizes().clone(), nested.get_nested_strides().clone(), nested.get_storage_offsets().clone());
}

void check_supported(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_quantized() && !tensor.is_mkldnn(),
                              tensor.is_quantized() ? "quantized" : "mkldnn",
                              " tensors are not supported on vgpu: move the operands to the CPU first");
}

}  // namespace

c10::SmallVector<at::Tensor, 3> dense_members(const at::Tensor& tensor) {
  if (!tensor.is_sparse() && !tensor.unsafeGetTensorImpl()->is_sparse_compressed()) return {tensor};
  return c10::SmallVector<at::Tensor, 3>(SparseParts(tensor).members);
}

at::Tensor Aliases::lend_compound(const at::Tensor& tensor, Access access) {
  check_supported(tensor);
  const size_t position =
      std::find_if(compounds_.begin(), compounds_.end(), [&](const Compound& c) { return c.device.is_same(tensor); }) -
      compounds_.begin();
  if (position == compounds_.size()) compounds_.emplace_back().device = tensor;
  Compound& compound = compounds_[position];
  compound.access = std::max(compound.access, access);
  if (tensor.is_nested()) {
    c10::Storage twin = lend_bytes(*tensor.storage().unsafeGetStorageImpl(), 0, tensor.storage().nbytes(), access);
    if (!compound.host.defined()) compound.host = nested_over(std::move(twin), tensor);
  } else {
    SparseParts parts(tensor);
    compound.members = parts.members;
    for (at::Tensor& member : parts.members) member = lend(member, access);
    if (!compound.host.defined()) {
      // A kernel may overwrite one member and outgrow another. On copies, running out of memory loses nothing.
      if (access != Access::read) {
        for (at::Tensor& member : parts.members) compound.drafts.push_back(member = member.clone());
      }
      compound.host = parts.build();
    }
  }
  if (tensor.requires_grad() && !compound.host.is_inference()) compound.host.set_requires_grad(true);
  return compound.host;
}

void Aliases::write_back(const Compound& compound) {
  if (compound.access == Access::read || compound.host.is_nested()) return;
  SparseParts parts(compound.host);
  std::vector<size_t> in_place;
  for (size_t i = 0; i < parts.members.size(); ++i) {
    at::Tensor& member = parts.members[i];
    if (!compound.drafts.empty() && member.is_same(compound.drafts[i]) &&
        member.sizes() == compound.members[i].sizes()) {
      in_place.push_back(i);
      member = compound.members[i];
    } else {
      member = adopt(std::move(member));
    }
  }
  for (const size_t i : in_place) lend(compound.members[i], Access::read).copy_(compound.drafts[i]);  // pinned already
  parts.assign_to(compound.device);
}

at::Tensor Aliases::adopt_compound(at::Tensor result) {
  check_supported(result);
  for (const Compound& compound : compounds_) {
    if (compound.host.is_same(result)) return compound.device;
  }
  if (result.is_nested()) {
    return nested_over(adopt_storage(result.use_count() == 1 ? result.storage() : c10::Storage(result.storage())),
                       result);
  }
  SparseParts parts(result);
  result.reset();  // so that the members have one owner, and can be taken over
  for (at::Tensor& member : parts.members) member = adopt(std::move(member));
  return parts.build();
}

}  // namespace vgpu
