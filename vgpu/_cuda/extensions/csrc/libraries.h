// The loaded libraries. An extension's has its __device__ and __constant__ variables, and its literals.
#pragma once

#include "bridge.h"

namespace vgpu {

struct Segment {
  Range range;  // of no bytes if there is none
  bool is_writable;
};

Segment find_segment(const char* address);

}  // namespace vgpu
