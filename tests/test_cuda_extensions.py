"""Building CUDA extensions as people do: `load_inline` with torch's headers, and a package with a setup.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import GiB, vgpu_command, write

pytestmark = pytest.mark.slow

CUDA = r"""
#include <ATen/AccumulateType.h>
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/DeviceUtils.cuh>
#include <ATen/native/cuda/block_reduce.cuh>
#include <THC/THCAtomics.cuh>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

template <class T>
__global__ void add_rows(const at::PackedTensorAccessor32<T, 2, at::RestrictPtrTraits> x, T* sums, int shift) {
  __shared__ float scratch[32];
  CUDA_KERNEL_ASSERT(shift >= 0);
  at::acc_type<T, true> sum = 0;
  for (int i = threadIdx.x; i < x.size(1); i += blockDim.x) sum += x[blockIdx.x][i];
  const float total = at::native::cuda_utils::BlockReduceSum(float(sum), scratch);
  if (threadIdx.x == 0) gpuAtomicAdd(sums + blockIdx.x + shift, T(total));
}

at::Tensor row_sums(const at::Tensor& x, int64_t threads, int64_t shift) {
  const c10::cuda::CUDAGuard guard(x.device());
  TORCH_CHECK(at::cuda::getCurrentDeviceProperties()->warpSize == at::cuda::warp_size());
  at::Tensor sums = x.new_zeros({x.size(0)});
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "row_sums", [&] {
    add_rows<scalar_t><<<x.size(0), threads, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 2, at::RestrictPtrTraits>(), sums.data_ptr<scalar_t>(), shift);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  at::cuda::CUDAEvent done;
  done.record();
  return sums;
}

int64_t first_byte(const at::Tensor& x) {
  char byte;
  C10_CUDA_CHECK(cudaMemcpy(&byte, x.data_ptr(), 1, cudaMemcpyDeviceToHost));
  return byte;
}

TORCH_LIBRARY(own, m) {
  m.def("row_sums(Tensor x, int threads=64, int shift=0) -> Tensor").impl("row_sums", c10::kCUDA, row_sums);
  m.def("first_byte", first_byte);
}
"""
LOAD = f"""
import sys, torch
from torch.utils.cpp_extension import load_inline
load_inline("own", "", {CUDA!r}, is_python_module=False, no_implicit_headers=True, build_directory=sys.argv[1])
row_sums = torch.ops.own.row_sums
"""
USE = r"""
import pytest, warnings
warnings.simplefilter("error", RuntimeWarning)
for dtype in (torch.float, torch.double, torch.half, torch.bfloat16):
    x = torch.randn(100, 5, device="cuda:1", dtype=dtype).t()
    torch.testing.assert_close(row_sums(x), x.sum(1), rtol=1e-2, atol=1e-4)

x = torch.ones(4, 9, device="cuda")
(side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    assert row_sums(x * 2).tolist() == [18] * 4
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    sums = row_sums(x + 1)
x += 1
graph.replay()
assert sums.tolist() == [27] * 4

with pytest.raises(RuntimeError, match=r"(?s)atomic out of bounds.*`sums`.*add_rows.*cuda.cu:\d+: if .* gpuAtomicAdd"):
    row_sums(x, shift=1)
with pytest.raises(torch.AcceleratorError, match="(?s)invalid.*argument.*2048"):
    row_sums(x, threads=2048)
with pytest.raises(torch.AcceleratorError, match="(?s)device-side assert.*shift >= 0"):
    row_sums(x, shift=-1)
"""
FORECAST = """
sums = row_sums(torch.empty(1024, 2**20, device="cuda"))
if sys.argv[2:]:
    torch.ops.own.first_byte(sums)
"""


def test_an_op_with_torchs_helpers_runs_and_is_forecast(tmp_path):
    (real := tmp_path / "own.so").write_text("a real build")
    vgpu_command("run", "--gpus", 2, "-c", LOAD + USE, tmp_path)
    assert real.read_text() == "a real build"

    report = json.loads(vgpu_command("fit", "--json", "-c", LOAD + FORECAST, tmp_path).stdout)
    assert report["fits"] and report["peak_allocated"] == 4 * GiB + 4096
    assert (
        "read the result of skipped work"
        in vgpu_command("fit", "-c", LOAD + FORECAST, tmp_path, "read", status=3).stdout
    )


SETUP = """
    import subprocess
    from setuptools import setup
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

    assert b"release 1" in subprocess.check_output([f"{CUDA_HOME}/bin/nvcc", "-V"])
    flags = {"nvcc": ["--threads", "4", "-gencode", "arch=compute_75,code=sm_75", "-Xcompiler", "-Wall,-DVALUE=7"]}
    extension = CUDAExtension("filler", ["module.cpp", "fill.cu"], extra_compile_args=flags, extra_link_args=["-s"])
    setup(name="filler", version="1", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
MODULE = """
    #include <Python.h>
    #include <cuda_runtime.h>
    void fill(int* out, cudaStream_t stream);
    PyObject* call(PyObject*, PyObject* address) { fill((int*)PyLong_AsVoidPtr(address), nullptr); Py_RETURN_NONE; }
    PyMethodDef methods[] = {{"fill", call, METH_O}, {}};
    PyModuleDef definition = {PyModuleDef_HEAD_INIT, "filler", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit_filler() { return PyModule_Create(&definition); }
"""
FILL = """
    __global__ void kernel(int* out) { out[0] = VALUE, out[1] = __CUDA_ARCH__; }
    void fill(int* out, cudaStream_t stream) { kernel<<<1, 1, 0, stream>>>(out); }
"""


def test_a_package_installs_and_is_never_taken_for_a_real_build(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name, text in {"setup.py": SETUP, "module.cpp": MODULE, "fill.cu": FILL}.items():
        write(project / name, text)
    install = ["pip", "install", "--no-build-isolation", "--no-index", "--target", tmp_path / "site", "."]
    vgpu_command("run", *install, cwd=project)

    code = "import torch, filler; filler.fill((x := torch.zeros(2).int().cuda()).data_ptr()); print(x.tolist())"
    assert vgpu_command("run", "-c", code, cwd=tmp_path / "site").stdout == "[7, 750]\n"
    plain = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
    assert "ImportError: built-under-vgpu-and-runs-only-there" in plain.stderr
    (built,) = project.glob("build/lib*/filler*.so")
    assert os.path.getmtime(built) < os.path.getmtime(project / "fill.cu")
    assert all("/vgpu-checked-" in str(each) for each in project.glob("build/**/*.o"))


@pytest.mark.parametrize("verbose", [False, True])
def test_a_refusal_in_either_kind_of_file_is_unsupported(tmp_path, verbose):
    code = f"""
import pytest, vgpu
from torch.utils.cpp_extension import load_inline
for feature, host, device in [
    ("cuBLAS", "#include <cublas_v2.h>\\nvoid f(cublasHandle_t h) {{ cublasDestroy(h); }}", "int unused;"),
    ("inline PTX", "", '__global__ void k() {{ asm("exit;"); }}'),
]:
    with pytest.raises(vgpu.Unsupported) as caught:
        load_inline("refused", host, device, no_implicit_headers=True, verbose={verbose})
    assert caught.value.feature == feature
"""
    vgpu_command("run", "-c", code, env={"TORCH_EXTENSIONS_DIR": str(tmp_path)})
