// The tensors inside the dispatcher's boxed values: a tensor, an optional one, or a list of either.
#pragma once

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

}  // namespace vgpu
