"""Bugs that the checks catch. Where it is not obvious, a twin shows that the right code passes."""

import re
import runpy
import warnings

import pytest
import torch

import vgpu
from tests.cuda.extensions.common import kernel, randn, warned, zeros
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def shifted_copy():
    return kernel("""
        __global__ void k(const float* source, float* target, int n, int from, int to) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) target[i + to] = source[i + from];
        }
    """)


@pytest.mark.parametrize("count", [1000, 1024, 2**19])
def test_a_store_one_past_the_end_raises_whatever_lies_there(shifted_copy, count):
    """The source is made just after the target, and so would be the next block."""
    target, source, blocks = torch.empty(count, device="cuda"), torch.ones(count, device="cuda"), -(-count // 256)
    shifted_copy(blocks, 256, source, target, count, 0, 0)
    with pytest.raises(RuntimeError) as caught:
        shifted_copy(blocks, 256, source, target, count, 0, 1)
    first, second, third = str(caught.value).splitlines()
    assert first == f"store out of bounds: 4 bytes at byte {4 * count} of `target`, which has {4 * count}."
    assert second == f"  in kernel k, block ({blocks - 1}, 0, 0), thread ({(count - 1) % 256}, 0, 0)"
    assert re.fullmatch(r"  at \S+\.cu:4: if \(i < n\) target\[i \+ to\] = source\[i \+ from\];", third)
    assert source.eq(1).all()


def test_a_store_before_the_start_or_in_another_tensor_raises(shifted_copy):
    source, target, other = randn(64), randn(64), zeros(64, dtype=torch.float)
    for offset in (-1, (other.data_ptr() - target.data_ptr()) // 4):
        if abs(offset) < 2**31:
            with pytest.raises(RuntimeError, match="store out of bounds"):
                shifted_copy(1, 32, source, target, 32, 0, offset)
    assert not other.any()


def test_a_stray_load_warns_once_and_goes_on(shifted_copy):
    source, target = randn(64), randn(64)
    with warned() as texts:
        shifted_copy(2, 32, source, target, 64, 3, 0)
    assert len(texts) == 1 and texts[0].startswith(
        "RuntimeWarning: load out of bounds: 4 bytes at byte 256 of `source`"
    )
    assert torch.equal(target[:61], source[3:])


def test_a_host_pointer_raises_unless_it_is_pinned():
    launch = kernel("__global__ void k(int** table, int* out) { *out = **table; }")
    on_host, pinned, out = (
        torch.tensor([5], dtype=torch.int32),
        torch.tensor([6], dtype=torch.int32).pin_memory(),
        zeros(1),
    )
    launch(1, 1, torch.tensor([pinned.data_ptr()], device="cuda"), out)
    assert out.item() == 6
    for address, words in ((on_host.data_ptr(), "a host pointer"), (0, "a null pointer")):
        with pytest.raises(torch.AcceleratorError, match=f"illegal memory access(.|\n)*{words}(.|\n)*kernel k"):
            launch(1, 1, torch.tensor([address], device="cuda"), out)


def test_another_cards_tensor_raises(shifted_copy):
    source, target = torch.ones(2, 4, device="cuda:1")
    with pytest.raises(torch.AcceleratorError, match="`source` is on cuda:1"):
        shifted_copy(1, 4, source, target, 4, 0, 0)
    with torch.cuda.device(1):
        shifted_copy(1, 4, source, target, 4, 0, 0)


@pytest.fixture(scope="module")
def buggy():
    """One kernel with a bug for each number, to spare compiling."""
    launch = kernel("""
        #include <assert.h>
        __global__ void k(int bug, int* out, int zero) {
          __shared__ int first[64], second[64];
          __shared__ char bytes[64];
          extern __shared__ int dynamic[];
          const int t = threadIdx.x;
          first[t] = second[t] = bytes[t] = t;
          if (bug != 1) __syncthreads();
          out[t] = first[63 - t] + bytes[63 - t];
          if (bug != 2) __syncthreads();
          first[t] = -1;
          if (bug == 3) first[t + 1 + zero] = 0;
          if (bug == 4) dynamic[t + 1] = 0;
          if (bug == 5) out[t] = second[t + 1 + zero];
          if (bug == 6 && t < 16) __syncthreads();
          if (bug == 7) {
            if (t % 2) __syncthreads();
            else __syncthreads();
          }
          if (bug == 8) atomicAdd(dynamic, 1);
          if (bug == 9) dynamic[t] += t;
          if (bug == 10) assert(t < 40);
          if (bug == 11) out[t] = ((const int4*)(out + 1))->y;
          if (bug == 12) out[t] = t / zero;
          if (bug == 13) out[t] = 1u << (32 + zero);
          if (bug == 14) out[t] = 1e20f + zero;
          if (bug == 15 && t < 8) out[t] = __shfl_down_sync(0xffffffff, t, 4);
          if (bug == 16) dynamic[0] = t;
          if (bug == 17) dynamic[0] = 5;
          if (bug == 18) memset(out + t, 0, 8 + zero);
          if (bug != 6) __syncthreads();
        }
    """)
    return lambda bug: launch(1, 64, bug, zeros(64), 0, shared_mem=256)


@pytest.mark.parametrize("bug", [0, 17])
def test_twins_and_stores_of_one_value_pass(buggy, bug):
    with warned() as texts:
        buggy(bug)
    assert texts == []


@pytest.mark.parametrize(
    ("bug", "error", "words"),
    [
        (
            3,
            RuntimeError,
            ["store out of bounds in shared memory", "byte 256 of `first`", "thread (63, 0, 0)", "bug == 3"],
        ),
        (4, RuntimeError, ["store out of bounds in shared memory", "`extern __shared__`, which has 256"]),
        (6, RuntimeError, ["divergent barrier", "kernel's end", "bug == 6"]),
        (7, RuntimeError, ["divergent barrier", "if (t % 2) __syncthreads();", "else __syncthreads();"]),
        (
            10,
            torch.AcceleratorError,
            ["device-side assert triggered", "Assertion `t < 40` failed", "thread (40, 0, 0)"],
        ),
        (11, torch.AcceleratorError, ["misaligned address", "not a multiple of 16", "bug == 11"]),
        (12, RuntimeError, ["integer division by zero", "bug == 12"]),
        (18, RuntimeError, ["store out of bounds: 8 bytes at byte 252 of `out`", "bug == 18"]),
    ],
)
def test_faults_raise_and_the_next_launch_works(buggy, bug, error, words):
    with pytest.raises(error) as caught:
        buggy(bug)
    assert [word for word in words if word not in str(caught.value)] == []
    buggy(0)


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        (
            1,
            ["RaceWarning: race in shared memory: a load", "`first`", "first[t] = second[t]", "out[t] = first[63 - t]"],
        ),
        (2, ["RaceWarning: race in shared memory: a store", "another thread's load", "first[t] = -1;"]),
        (5, ["RuntimeWarning: load out of bounds in shared memory", "`second`"]),
        (8, ["RuntimeWarning: update of uninitialized shared memory", "bug == 8"]),
        (9, ["RuntimeWarning: update of uninitialized shared memory", "bug == 9"]),
        (13, ["RuntimeWarning: a shift"]),
        (14, ["RuntimeWarning: a float does not fit"]),
        (15, ["RuntimeWarning: the mask 0xffffffff names lanes that never", "bug == 15"]),
        (16, ["RaceWarning: race in shared memory: a store", "another thread's store"]),
    ],
)
def test_doubts_warn(buggy, bug, words):
    with warned() as texts:
        buggy(bug)
    assert [word for word in words if word not in texts[0]] == []


def test_the_manuals_example():
    with warned() as texts:
        runpy.run_path(str(ROOT / "examples/missing_barrier.py"))
    shown = (ROOT / "docs/cuda_extensions.md").read_text()
    assert [line for line in re.sub(r"/\S+/kernel.cu", "kernel.cu", texts[0]).splitlines() if line not in shown] == []


def test_a_filter_makes_a_race_an_error(buggy):
    with warnings.catch_warnings(), pytest.raises(vgpu.RaceWarning):
        warnings.simplefilter("error", vgpu.RaceWarning)
        buggy(1)


def test_a_warps_barrier_orders_only_the_lanes_that_it_names():
    launch = kernel("""
        __global__ void k(int* out, int partner) {
          __shared__ short s[64];
          const int t = threadIdx.x;
          s[t] = t;
          __syncwarp(t % 32 < 16 ? 0x0000ffff : 0xffff0000);
          out[t] = s[t ^ partner];
        }
    """)
    for partner, races in ((1, 0), (15, 0), (16, 1), (32, 1)):
        with warned() as texts:
            launch(1, 64, out := zeros(64), partner)
        assert len(texts) == races and out.tolist() == [t ^ partner for t in range(64)]


def test_a_float_for_a_float_parameter_warns():
    """Torch passes a double, whatever the kernel takes."""
    with pytest.warns(RuntimeWarning, match="`x` has 4 bytes"):
        kernel("__global__ void k(float* out, float x) { *out = x; }")(1, 1, out := randn(1), 2.0)
    assert out.item() == 0


@pytest.mark.parametrize(
    ("source", "feature"),
    [
        ('__global__ void k(int* x) { asm volatile("mov.u32 %0, %%laneid;" : "=r"(*x)); }', "inline PTX"),
        ("#include <mma.h>\nusing namespace nvcuda;\n__global__ void k() { wmma::fragment<int> a; }", "wmma"),
        ("#include <cutlass/gemm/device/gemm.h>\n__global__ void k() {}", "CUTLASS"),
        ("#include <cublas_v2.h>\nvoid f(cublasHandle_t h) { cublasDestroy(h); }\n__global__ void k() {}", "cuBLAS"),
        ("#include <thrust/sort.h>\n__global__ void k() { thrust::sort(0, 0); }", "Thrust"),
        ("__global__ void j() {}\n__global__ void k() { j<<<1, 1>>>(); }", "dynamic parallelism"),
    ],
)
def test_what_cannot_run_is_refused_by_name_as_it_is_built(source, feature):
    with pytest.raises(vgpu.Unsupported) as caught:
        kernel(source)
    assert caught.value.feature == feature


def test_what_is_only_mentioned_is_not_refused():
    source = """
        #include <cublas_v2.h>
        #include <mma.h>
        using namespace nvcuda;
        inline __device__ int lane() { int id; asm("mov.u32 %0, %%laneid;" : "=r"(id)); return id; }
        __global__ void k(int* out) { *out = sizeof("k<<<1, 1>>>(); __vgpu_shared__ wmma"); }
    """
    kernel(source)(1, 1, out := zeros(1))
    assert out.item() == 36


@pytest.mark.parametrize("statement", ["undeclared(x)", "atomicAdd((long*)x, 1l)", "*x = *x + *x"])
def test_the_programs_own_mistakes_fail_as_they_do_with_nvcc(statement):
    """Torch's flags turn half's operators off."""
    with pytest.raises(RuntimeError, match=r"(?s)Kernel compilation failed.*\.cu.3") as caught:
        kernel(f"#include <cuda_fp16.h>\n__global__ void k(__half* x) {{\n{statement}; }}")
    assert not isinstance(caught.value, vgpu.Unsupported)
