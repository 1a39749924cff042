// What a kernel needs to know of its op's schema, worked out once.
#pragma once

#include <ATen/core/function_schema.h>

#include "aliases.h"

namespace vgpu {

enum class Kind : uint8_t { plain, tensors, device, generator };

struct Parameter {
  Kind kind = Kind::plain;
  Access access = Access::read;
  bool any_device = false;
};

struct Plan {
  Plan(const c10::FunctionSchema& schema, c10::DispatchKey key, uint64_t any_device)
      : cpu_keys(c10::DispatchKeySet(key).remove_backend(c10::BackendComponent::PrivateUse1Bit) |
                 c10::DispatchKeySet(c10::BackendComponent::CPUBit)) {
    for (const c10::Argument& argument : schema.arguments()) {
      const c10::Type* type = argument.type().get();
      while (type->containedTypes().size() == 1) type = type->containedTypes()[0].get();  // optionals and lists
      Parameter parameter;
      if (type->kind() == c10::TypeKind::TensorType) parameter.kind = Kind::tensors;
      if (type->kind() == c10::TypeKind::DeviceObjType) parameter.kind = Kind::device;
      if (type->kind() == c10::TypeKind::GeneratorType) parameter.kind = Kind::generator;
      if (argument.alias_info() && argument.alias_info()->isWrite()) {
        parameter.access = argument.is_out() ? Access::out : Access::write;
      }
      parameter.any_device = any_device & 1;
      any_device >>= 1;
      parameters.push_back(parameter);
    }
  }

  c10::DispatchKeySet cpu_keys;  // select the kernel that the CPU would run
  std::vector<Parameter> parameters;
};

}  // namespace vgpu
