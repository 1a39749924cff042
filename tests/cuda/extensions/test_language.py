"""Valid kernels give a card's values, with no warning."""

import math

import pytest
import torch

from tests.cuda.extensions.common import WITH_HALF_OPERATORS, kernel, randn, zeros

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MATMUL = """
template <int TILE>
__global__ void __launch_bounds__(TILE * TILE) k(const float* __restrict__ a, const float* b, float* c, int n) {
  __shared__ __align__(16) float left[TILE][TILE + 1], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
    right[y][x] = column < n && start + y < n ? b[(start + y) * n + column] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TILE; ++i) sum += left[y][i] * right[i][x];
    __syncthreads();
  }
  if (row < n && column < n) c[row * n + column] = sum;
}
"""


def test_a_tiled_matmul(both_modes):
    a, b, c = randn(3, 70, 70)
    kernel(MATMUL, "k<16>")((5, 5, 1), (16, 16, 1), a, b, c, 70)
    torch.testing.assert_close(c, a @ b, atol=1e-4, rtol=1e-5)


def test_each_way_to_declare_shared_memory():
    source = """
        extern __shared__ __align__(16) char outer[];
        __shared__ int counter;
        template <class T> struct Dynamic {
          __device__ operator T*() { extern __shared__ int raw[]; return (T*)raw; }
        };
        template <class A, class B> struct Pair { A a; B b; };
        __device__ void count() { atomicAdd(&counter, 1); }
        __global__ void k(int* out) {
          static __shared__ Pair<short, Pair<char, int>> pairs[32], one;
          __shared__ union { int whole; unsigned char bytes[4]; } both;
          int volatile __shared__ late[2];
          __shared__ int* pointers[1];
          const int t = threadIdx.x;
          auto copying = [=](int value) { pairs[t].b.b = value; };
          auto bare = [](int i) { return pairs[i].b.b; };
          copying(2 * t);
          ((int*)outer)[t] = 100 + t;
          if (t < 4) both.bytes[t] = t + 1;
          if (t == 0) counter = 0, one.a = 7, late[1] = sizeof(pairs) / sizeof(one), pointers[0] = out;
          __syncthreads();
          count();
          __syncthreads();
          int* dynamic = Dynamic<int>();
          const int values[] = {bare(31 - t), dynamic[31 - t], both.whole, counter, one.a, late[1]};
          for (int i = 0; i < 6; ++i) pointers[0][t * 6 + i] = values[i];
        }
    """
    kernel(source)(1, 32, out := zeros(32, 6), shared_mem=128)
    assert out.tolist() == [[2 * (31 - t), 131 - t, 0x04030201, 32, 7, 32] for t in range(32)]


def test_shuffles_votes_and_barriers(both_modes):
    source = """
        __global__ void k(long long* out) {
          const int t = threadIdx.y * blockDim.x + threadIdx.x;
          const unsigned all = 0xffffffff;
          const long long values[] = {
              __shfl_sync(all, t, 3), __shfl_sync(all, t, 11, 8), __shfl_up_sync(all, t, 2, 16),
              (long long)__shfl_down_sync(all, (double)t, 5), __shfl_xor_sync(all, (1ll << 40) + t, 9),
              __ballot_sync(all, t % 3 == 0), __any_sync(all, t == 40), __all_sync(all, t < 40),
              __match_any_sync(all, t / 8), __reduce_add_sync(all, t),
              t % 2 ? __shfl_xor_sync(0xaaaaaaaa, t, 2) : __shfl_xor_sync(0x55555555, t, 4),
              __syncthreads_count(t % 4 == 0), __syncthreads_and(t < 63), __syncthreads_or(t == 63)};
          for (int i = 0; i < 14; ++i) out[t * 14 + i] = values[i];
        }
    """
    kernel(source)(1, (8, 8, 1), out := zeros(64, 14, dtype=torch.int64))
    for t, row in enumerate(out.tolist()):
        first, lane = t // 32 * 32, t % 32
        shuffled = [first + 3, t // 8 * 8 + 3, t - 2 * (t % 16 >= 2), t + 5 * (lane < 27), 2**40 + (t ^ 9)]
        votes = [sum(1 << i for i in range(32) if (first + i) % 3 == 0), t >= 32, t < 32, 255 << lane // 8 * 8]
        assert row == [*shuffled, *votes, sum(range(first, first + 32)), t ^ (2 if t % 2 else 4), 16, 0, 1]


@pytest.mark.parametrize("name", ["direct", "through_a_call"])
def test_threads_that_return_early_hold_nobody_up(name):
    source = """
        (int* out, int n) {
          __shared__ int values[64];
          const int t = threadIdx.x;
          if (t >= n) return;
          values[t] = __popc(__ballot_sync(0xffffffff, 1));
          __syncthreads();
          out[t] = values[n - 1 - t];
        }
    """
    caller = "__global__ void through_a_call(int* out, int n) { helper(out, n); }"
    kernel(f"__global__ void direct{source} __device__ void helper{source} {caller}", name)(1, 64, out := zeros(40), 40)
    assert out.tolist() == [8] * 8 + [32] * 32


def test_atomics(both_modes):
    source = """
        #include <cuda_fp16.h>
        __device__ void atomic_max(float* address, float value) {
          int old = *(int*)address, assumed;
          do {
            assumed = old;
            old = atomicCAS((int*)address, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
          } while (old != assumed);
        }
        __global__ void k(int* whole, float* single, double* wide, __half* narrow) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          atomicAdd(whole, i), atomicSub(whole + 1, 1), atomicMin(whole + 2, -i), atomicMax(whole + 3, i);
          atomicOr(whole + 4, 1 << i % 20), atomicXor(whole + 5, i + 1), atomicInc((unsigned*)whole + 6, 99);
          atomicAdd(single, 0.5f), atomicAdd(wide, i), atomicAdd(narrow + i % 4, __float2half(1));
          atomic_max(single + 1, i);
        }
    """
    results = [
        zeros(size, dtype=dtype)
        for size, dtype in ((7, torch.int), (2, torch.float), (1, torch.double), (4, torch.half))
    ]
    kernel(source)(32, 128, *results)
    total = 4096 * 4095 // 2
    assert [each.tolist() for each in results] == [
        [total, -4096, -4095, 4095, 2**20 - 1, 4096, 96],
        [2048, 4095],
        [total],
        [1024] * 4,
    ]


def test_threads_and_blocks_may_wait_for_each_other_through_memory():
    source = """
        __global__ void k(int* lock, int* total, volatile int* arrived, int* out) {
          while (atomicCAS(lock, 0, 1)) {}
          __threadfence();
          *(volatile int*)total += 1;
          __threadfence();
          atomicExch(lock, 0);
          atomicAdd((int*)arrived, 1);
          while (*arrived < gridDim.x * blockDim.x) {}
          out[blockIdx.x * blockDim.x + threadIdx.x] = *(volatile int*)total;
        }
    """
    kernel(source)(5, 40, *(zeros(1) for _ in range(3)), out := zeros(200))
    assert out.tolist() == [200] * 200


@pytest.mark.parametrize(
    ("dtype", "one", "word"), [(torch.half, "__half", "half"), (torch.bfloat16, "__nv_bfloat16", "bfloat16")]
)
def test_sixteen_bit_floats_round_as_torchs_do(dtype, one, word):
    source = f"""
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void k(const float2* wide, const {one}2* x, const {one}2* y, {one}2* out, float2* back, int n) {{
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          out[i] = __float22{word}2_rn(wide[i]);
          out[n + i] = __hadd2(x[i], y[i]);
          out[2 * n + i] = x[i] * y[i];
          out[3 * n + i] = __halves2{word}2(__hdiv(x[i].x, y[i].x), x[i].y / y[i].y);
          out[4 * n + i] = __hfma2(x[i], y[i], x[i]);
          back[i] = __{word}22float2(x[i]);
        }}
    """
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)  # every value
    y, wide = x[torch.randperm(len(x))], torch.randint(-(2**31), 2**31, x.shape, dtype=torch.int32).view(torch.float)
    wide[::2] = ((x.double() + x.roll(1).double()) / 2)[::2]  # ties
    out, back = zeros(5, len(x), dtype=dtype), zeros(len(x), dtype=torch.float)
    kernel(source, options=WITH_HALF_OPERATORS)(128, 256, wide.cuda(), x.cuda(), y.cuda(), out, back, len(x) // 2)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(back.cpu(), x.float(), **exact)
    torch.testing.assert_close(out[:4].cpu(), torch.stack([wide.to(dtype), x + y, x * y, x / y]), **exact)
    fused = (x.double() * y.double() + x.double()).to(dtype)  # which torch rounds twice
    torch.testing.assert_close(
        out[4].cpu(), fused, rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).tiny, equal_nan=True
    )


def test_float8_rounds_and_saturates():
    source = """
        #include <cuda_fp8.h>
        __global__ void k(const float* x, float* out) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          out[2 * i] = float(__nv_fp8_e4m3(x[i])), out[2 * i + 1] = float(__nv_fp8_e5m2(x[i]));
        }
    """
    x = torch.randn(4096) * 2.0 ** torch.randint(-18, 18, (4096,))
    kernel(source)(16, 256, x.cuda(), out := zeros(4096, 2, dtype=torch.float))
    for column, dtype in enumerate((torch.float8_e4m3fn, torch.float8_e5m2)):
        assert torch.equal(
            out[:, column].cpu(), x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()
        )


INTRINSICS = {
    "__expf(x)": math.exp(0.75),
    "__powf(x, 3)": 0.75**3,
    "rsqrtf(x)": 0.75**-0.5,
    "__fdividef(1, x)": 4 / 3,
    "__saturatef(x + 1)": 1,
    "erfinvf(x)": 0.8134198475976185,
    "normcdfinvf(x / 1000)": -3.174683527455065,
    "erfcxf(x)": math.exp(0.75**2) * math.erfc(0.75),
    "sinpif(x)": 0.5**0.5,
    'max(x, nanf(""))': 0.75,
    "__float2int_rn(x + 1.75f)": 2,
    "__float2int_ru(x)": 1,
    "__float2int_rd(-x)": -1,
    "__float2int_rz(x * 1e20f)": 2**31 - 1,
    "__float2uint_rn(-x * 9)": 0,
    "(__fadd_ru(x, 1e-30f) - x) * (1 << 24)": 1,
    "(__fadd_rz(x, -1e-30f) - x) * (1 << 24)": -1,
    "min(-1, 3u)": 3,
    "__clz(n - 12) + __clz(n)": 60,
    "__ffs(n) + __popc(n)": 5,
    "__brev(n) >> 28": 3,
    "__umulhi(1u << 31, n)": 6,
    "__mul24(-n, 1 << 24 | 2)": -24,
    "__byte_perm(0x33221100, 0x77665544, 0x0051) & 0xffff": 0x5511,
    "__funnelshift_l(0xab000000, 1, n - 4)": 0x1AB,
    "__dp4a(0x01ff0203, 0x02020202, n)": 22,
    "sizeof(float3) + alignof(float4) + alignof(char2) + alignof(double4)": 46,
}


def test_intrinsics():
    stores = "".join(f"out[{i}] = {call};\n" for i, call in enumerate(INTRINSICS))
    source = f"__global__ void k(double* out, double wide, int n) {{ float x = wide; {stores} }}"
    kernel(source)(1, 1, out := zeros(len(INTRINSICS), dtype=torch.double), 0.75, 12)
    assert dict(zip(INTRINSICS, out.tolist(), strict=True)) == pytest.approx(INTRINSICS, rel=2e-6)


def test_cooperative_groups():
    source = """
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <cooperative_groups/scan.h>
        namespace cg = cooperative_groups;
        __device__ int sum(cg::thread_group group, int* scratch, int value) {
          for (int half = group.size() / 2, rank = group.thread_rank(); half; half /= 2) {
            scratch[rank] = value;
            group.sync();
            if (rank < half) value += scratch[rank + half];
            group.sync();
          }
          return value;
        }
        __global__ void k(int* out) {
          __shared__ int scratch[64];
          const auto block = cg::this_thread_block();
          const auto tile = cg::tiled_partition<8>(block);
          const int t = block.thread_rank();
          int* row = out + 7 * cg::this_grid().thread_rank();
          row[0] = cg::reduce(tile, t, cg::plus<int>());
          row[1] = cg::exclusive_scan(tile, 1) + 10 * tile.meta_group_rank();
          row[2] = tile.shfl(t, 2);
          row[3] = tile.ballot(t % 2);
          if (t % 4 == 1) row[4] = cg::coalesced_threads().thread_rank();
          const int total = sum(block, scratch, t), part = sum(tile, scratch + t / 8 * 8, t);
          if (t == 0) row[5] = total;
          if (t % 8 == 0) row[6] = part;
        }
    """
    kernel(source)(2, 64, out := zeros(128, 7))
    for i, row in enumerate(out.tolist()):
        t, first = i % 64, i % 64 // 8 * 8
        own = [8 * first + 28, t % 8 + 10 * (t // 8), first + 2, 0xAA, t % 32 // 4 * (t % 4 == 1)]
        assert row == [*own, 2016 * (t == 0), (8 * first + 28) * (t == first)]


def test_printf_comes_in_the_order_of_the_blocks(capfd):
    kernel('__global__ void k(double x) { if (!threadIdx.x) printf("%d %.1f %s\\n", blockIdx.x, x, "ok"); }')(3, 2, 1.5)
    torch.cuda.synchronize()
    assert capfd.readouterr().out == "0 1.5 ok\n1 1.5 ok\n2 1.5 ok\n"


def test_what_nvcc_forgives(both_modes):
    source = """
        typedef long long int64_t;
        __device__ __noinline__ int has_no_return(int* out) { out[0] = 1; }
        __global__ void k(int* out, double wide) {
          has_no_return(out);
          const int narrowed[] = {wide};
          out[1] = narrowed[0];
        }
    """
    kernel(source)(1, 1, out := zeros(2), 2.0)
    assert out.tolist() == [1, 2]


def test_a_thread_may_have_a_large_array():
    source = """
        __global__ void k(int* out, int n) {
          int own[100000];
          for (int i = 0; i < n; ++i) own[i] = i + threadIdx.x;
          __syncthreads();
          out[threadIdx.x] = own[threadIdx.x] + own[n - 1];
        }
    """
    kernel(source)(1, 4, out := zeros(4), 100000)
    assert out.tolist() == [99999 + 3 * t for t in range(4)]


def test_a_tensor_may_hold_pointers_to_others(both_modes):
    source = "__global__ void k(float** rows) { rows[blockIdx.x][threadIdx.x] = blockIdx.x + 1; }"
    rows = [zeros(16, dtype=torch.float) for _ in range(3)]
    kernel(source)(3, 16, torch.tensor([row.data_ptr() for row in rows], device="cuda"))
    assert [row.unique().item() for row in rows] == [1, 2, 3]
