// What one of the host's threads needs to run blocks.
#pragma once

#include "global_memory.h"
#include "shared_memory.h"

// The place in a kernel from which the runtime was called.
#define CALLER __builtin_return_address(0)

namespace vgpu {

struct Worker {
  Scheduler scheduler;
  SharedMemory shared{scheduler};
  GlobalMemory global{scheduler};
  std::string printed;
};

// Null outside a kernel.
VGPU_PER_THREAD Worker* this_worker;

}  // namespace vgpu
