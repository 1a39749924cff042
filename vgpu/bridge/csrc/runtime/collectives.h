// The parts of torch.distributed that Python cannot supply. vgpu/_cuda/distributed has the rest.
#pragma once

#include <c10/core/DispatchKey.h>

namespace vgpu {

// Wraps a c10d op's kernel, so that Python can call it: `call_boxed` itself keeps the GIL.
void release_gil_in(const char* name, c10::DispatchKey key);

// Call it once torch's own CUDA library has registered what it has.
void register_collectives();

}  // namespace vgpu
