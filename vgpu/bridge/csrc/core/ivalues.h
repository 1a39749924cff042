// The tensors inside the dispatcher's boxed values: a tensor, an optional one, or a list of either.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace vgpu {

template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
    }
  }
}

// A copy of the value with each tensor converted.
template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  const auto items = value.toListRef();
  if (items.empty() || !(items[0].isTensor() || items[0].isNone())) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  mapped.reserve(items.size());
  for (const c10::IValue& item : items) mapped.push_back(map_tensors(item, convert));
  return mapped;
}

// Appends all that the sizes of an op's results and temporaries can depend on, as a key for a cache. Layers repeat,
// so most calls have been seen before.
inline void describe(const c10::IValue& value, std::string& text) {
  const auto add = [&](const auto&... parts) {
    (text.append(reinterpret_cast<const char*>(&parts), sizeof parts), ...);
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add('t', tensor.scalar_type(), tensor.is_cpu(), tensor.device().index(),
        tensor.unsafeGetTensorImpl()->is_wrapped_number(), tensor.dim());
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) add(tensor.size(dim), tensor.stride(dim));
  } else if (value.isList()) {
    add('l', value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) describe(item, text);
  } else if (value.isInt() || value.isBool()) {
    add('i', value.isBool(), value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isDouble()) {
    add('d', value.toDouble());
  } else {
    text += value.isString() || value.isComplexDouble() ? c10::str(value) : value.tagKind();
  }
}

}  // namespace vgpu
