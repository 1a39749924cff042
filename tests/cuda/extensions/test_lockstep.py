"""Kernels that count on a warp's lanes running together. Each gives the values that it would then."""

import pytest
import torch

from tests.cuda.extensions.common import kernel, randn, warned, zeros

REDUCTION = """
__device__ void finish(QUALIFIER float* s, int t) {
  for (int step = 32; step; step /= 2) {
    s[t] += s[t + step];
    asm volatile("" ::: "memory");
  }
}
__global__ void k(const float* x, float* out) {
  extern __shared__ float s[];
  const int t = threadIdx.x;
  s[t] = x[blockIdx.x * 128 + t];
  __syncthreads();
  if (t < 64) s[t] += s[t + 64];
  __syncthreads();
  if (t < 32) finish(s, t);
  if (t == 0) out[blockIdx.x] += s[0];
}
"""


@pytest.mark.parametrize(("qualifier", "warns"), [("volatile", False), ("", True)])
def test_the_last_warp_of_a_reduction(qualifier, warns):
    """The first attempt's additions to `out` must be undone."""
    launch, x = kernel(REDUCTION.replace("QUALIFIER", qualifier)), randn(9, 128)
    for _ in range(2):
        with warned() as texts:
            launch(9, 128, x, out := torch.ones(9, device="cuda"), shared_mem=512)
        torch.testing.assert_close(out, x.sum(1) + 1, atol=1e-4, rtol=0)
        assert bool(texts) == warns and all(text.startswith("RaceWarning: race in shared memory") for text in texts)


def test_lanes_meet_again_after_branches_loops_and_calls():
    source = """
        __device__ void store_unless_odd(int* s, int t) {
          if (t % 2) return;
          s[t] += 1000;
        }
        __global__ void k(int* out) {
          __shared__ int s[32], flag;
          const int t = threadIdx.x;
          s[t] = 0;
          for (int round = 0; round < 3; ++round) {
            if (t == 29 - round) flag = round + 1;
            const int seen = flag;
            for (int i = 0; i < t; ++i) {
              if (i % 2) continue;
              s[t] += seen;
            }
            switch (t % 3) {
              case 0: s[t] += 100; break;
              default: do { store_unless_odd(s, t); } while (0);
            }
            out[round * 32 + t] = s[31 - t];
          }
        }
    """
    with warned():
        kernel(source)(1, 32, out := zeros(3, 32))
    s = [0] * 32
    for turn, row in enumerate(out.tolist()):
        s = [s[t] + (t + 1) // 2 * (turn + 1) + (100 if t % 3 == 0 else 1000 * (t % 2 == 0)) for t in range(32)]
        assert row == s[::-1]


def test_a_race_in_a_late_block_undoes_atomics_and_printing(capfd):
    source = """
        __global__ void k(int* count, int* out) {
          __shared__ int s[32];
          const int t = threadIdx.x;
          atomicAdd(count, 1);
          if (t == 0) printf("x");
          if (blockIdx.x < 7) return;
          s[t] = t;
          out[s[31 - t]] = t;  // without lockstep, the index is garbage
        }
    """
    with warned() as texts:
        kernel(source)(8, 32, count := zeros(1), out := zeros(32))
    assert (count.item(), out.tolist(), capfd.readouterr().out) == (256, list(range(31, -1, -1)), "x" * 8)
    assert len(texts) == 1 and "s[t] = t;" in texts[0] and "out[s[31 - t]]" in texts[0]


def test_an_update_without_atomics_loses_counts_as_on_a_card():
    with warned() as texts:
        kernel("__global__ void k(int* count) { *count += 1; }")(1, 32, count := zeros(1))
    assert count.item() == 1
    assert len(texts) == 1 and texts[0].startswith("RaceWarning: race in global memory: a load of byte 0 of `count`")
