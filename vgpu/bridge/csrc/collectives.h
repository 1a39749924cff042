// The parts of torch.distributed that Python cannot supply. vgpu/_cuda/distributed has the rest.
#pragma once

namespace vgpu {

// Call it once torch's own CUDA library has registered what it has.
void register_collectives();

}  // namespace vgpu
