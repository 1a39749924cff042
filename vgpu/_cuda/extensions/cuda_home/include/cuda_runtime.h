// Every .cu file begins with this. A .cpp file gets only the host's part.
#pragma once

#ifdef __CUDACC__
// The translator looks for these names.
#define __global__ __vgpu_global__
#define __device__ __vgpu_device__
#define __host__ __vgpu_host__
#define __constant__ __vgpu_device__
#define __shared__ __vgpu_shared__
#define __launch_bounds__(...) __vgpu_bounds__(__VA_ARGS__)
#define __restrict__  // the host's compiler would keep such a value across a barrier
#define __restrict
#define __builtin_assume(condition) ((void)0)
#else
#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__
#define __launch_bounds__(...)
#endif
#define __managed__
#define __grid_constant__
#define __maxnreg__(count)
#define __forceinline__ inline
#define __align__(nbytes) __attribute__((aligned(nbytes)))
#define __builtin_align__(nbytes) __align__(nbytes)
#define CUDARTAPI
#define CUDART_CB

#include "vgpu/runtime_calls.h"
#include "vgpu/vectors.h"

#ifdef __CUDACC__
#include <assert.h>
#include <limits.h>
#include <time.h>

#include <new>

#include "vgpu/floats.h"
#include "vgpu/integers.h"
#include "vgpu/kernel.h"
#include "vgpu/memory.h"
#include "vgpu/sync.h"
#endif
