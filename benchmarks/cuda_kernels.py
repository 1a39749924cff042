"""Workloads for CUDA extensions: two kernels in either mode, and building and loading a small extension."""

import json
import os
import sys
import tempfile
from subprocess import run

import torch

from benchmarks.worker import Work

ADD = """
__global__ void add(const float* x, const float* y, float* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] + y[i];
}
"""
MATMUL = """
__global__ void matmul(const float* a, const float* b, float* out, int size) {
  __shared__ float left[16][16], right[16][16];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int start = 0; start < size; start += 16) {
    left[y][x] = a[row * size + start + x];
    right[y][x] = b[(start + y) * size + column];
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += left[y][i] * right[i][x];
    __syncthreads();
  }
  out[row * size + column] = sum;
}
"""
WRAPPER = """
torch::Tensor sum_of(torch::Tensor x, torch::Tensor y) {
  torch::Tensor out = torch::empty_like(x);
  add<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
"""
LOAD = f"""
import time, torch
began = time.perf_counter()
from torch.utils.cpp_extension import load_inline
declaration = "torch::Tensor sum_of(torch::Tensor, torch::Tensor);"
module = load_inline("small", declaration, {ADD + WRAPPER!r}, functions="sum_of")
x = torch.ones(3, device="cuda")
assert module.sum_of(x, x).tolist() == [2] * 3
print(time.perf_counter() - began)
"""
LOAD_FOR_CPU = """
import time, torch
began = time.perf_counter()
from torch.utils.cpp_extension import load_inline
load_inline("small", "torch::Tensor sum_of(torch::Tensor x, torch::Tensor y) { return x + y; }", functions="sum_of")
print(time.perf_counter() - began)
"""


def kernel(name, way, cores=None):
    """A vector add's time is for each thread."""
    os.environ["VGPU_MACHINE"] = json.dumps(json.loads(os.environ["VGPU_MACHINE"]) | {"kernel_check": way == "checked"})
    torch.set_num_threads(cores or torch.get_num_threads())
    size = 512 if name == "matmul" else 2048
    x, y, out = (torch.randn(size, size, device="cuda") for _ in range(3))
    source, grid, block, count, op = {
        "add": (ADD, (size * size // 256, 1, 1), (256, 1, 1), size * size, lambda: x + y),
        "matmul": (MATMUL, (size // 16, size // 16, 1), (16, 16, 1), size, lambda: x @ y),
    }[name]
    compiled = torch.cuda._compile_kernel(source, name)
    compiled(grid, block, [x, y, out, count])
    torch.testing.assert_close(out, op(), rtol=1e-4, atol=1e-3)
    step = op if way == "torch" else lambda: compiled(grid, block, [x, y, out, count])
    return Work(step, units=count if name == "add" else 1)


def load(has_kernel, is_cached):
    """Each step is a new process. The remark has the time without its start, and torch's import."""
    folders, printed = [], []

    def prepare():
        if not (is_cached and folders):
            folders[:] = [tempfile.TemporaryDirectory()]

    def step():
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": folders[0].name}
        command = [sys.executable, "-c", LOAD if has_kernel else LOAD_FOR_CPU]
        printed[:] = [run(command, env=environment, capture_output=True, text=True, check=True).stdout]

    return Work(step, prepare=prepare, remark=lambda: f"{float(printed[0]):.2f} s of that to load and call")
