// Fires torch's GPUTrace events, on which TORCH_CUDA_SANITIZER=1 and `torch.cuda._gpu_trace` are built.
#pragma once

namespace vgpu {

// Call it once torch's own trace is active.
void start_gpu_trace();

}  // namespace vgpu
