"""A CUDA kernel with a bug that a card often hides. Try `vgpu run examples/missing_barrier.py`."""

import torch

SOURCE = """
__global__ void reverse(float* x) {
  __shared__ float tile[256];
  tile[threadIdx.x] = x[threadIdx.x];
  x[threadIdx.x] = tile[255 - threadIdx.x];
}
"""

reverse = torch.cuda._compile_kernel(SOURCE, "reverse")
reverse(grid=(1, 1, 1), block=(256, 1, 1), args=[torch.randn(256, device="cuda")])
