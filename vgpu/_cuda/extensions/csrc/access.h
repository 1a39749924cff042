// One load, store or atomic of a kernel's, just before it is made.
#pragma once

#include "order.h"

namespace vgpu {

struct Access {
  const char* address;
  size_t nbytes;
  bool is_store;
  Stamp manner;  // kAtomic, kVolatile or neither
  const void* place;

  const char* name() const { return manner == kAtomic ? "atomic" : is_store ? "store" : "load"; }
};

}  // namespace vgpu
