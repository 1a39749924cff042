#pragma once

#include <c10/core/TensorImpl.h>

namespace vgpu {

// The bytes of its storage that a tensor can reach.
struct Extent {
  size_t begin = 0, end = 0;

  explicit Extent(const c10::TensorImpl& tensor) {
    size_t elements = tensor.numel();
    if (elements == 0) return;
    if (!tensor.is_non_overlapping_and_dense()) {
      elements = 1;
      const auto sizes = tensor.sizes(), strides = tensor.strides();
      for (size_t dim = 0; dim < sizes.size(); ++dim) elements += (sizes[dim] - 1) * strides[dim];
    }
    const size_t itemsize = tensor.dtype().itemsize();
    begin = tensor.storage_offset() * itemsize;
    end = begin + elements * itemsize;
  }
};

}  // namespace vgpu
