#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <cstring>
#include <cub/cub.cuh>

#define CHECK(call) \
  if (const cudaError_t error = call) return 1000 * __LINE__ + error
#define EXPECT(condition) \
  if (!(condition)) return 1000 * __LINE__

__global__ void store(int* out, int value = 1, const float* = nullptr);
__global__ void store(int* out, int value, const float*) { *out = value; }

namespace inner {
template <class T, int value>
static __global__ void fixed(T out[]) {
  *out = value;
}
}  // namespace inner

__global__ void overloaded(int* out, int value) { *out = value; }
__global__ void overloaded(int* out, double) { *out = -1; }

struct Bundle {
  char padding[3];
  int* out;
  int value;
};
__global__ void bundled(const __grid_constant__ Bundle bundle) { *bundle.out = bundle.value; }

template <class Function, class... Arguments>
__global__ void apply(Function function, Arguments... arguments) {
  function(arguments...);
}
struct Assign {
  __device__ Assign(const Assign&) = default;
  Assign(int offset) : offset{offset} {}
  __device__ void operator()(int* out, int value) const { *out = value + offset; }
  int offset;
};

#define LAUNCH(kernel, ...) kernel<<<1, 1>>>(__VA_ARGS__)

// clang-format off
extern "C" int launches(int* out) {
  store<<<1, 1>>>(out);
  store << <dim3(1), 2 >> 1, 0, 0 >> > (out + 1, 2, NULL);
  ::inner::fixed<int, (3 > 2) + 2><<<1, 1>>>(out + 2);
  LAUNCH(overloaded, out + 3, 4);
  if (!out) LAUNCH(store, out); else bundled<<<1, 1>>>({{}, out + 4, 5});
  apply<<<1, 1>>>(Assign(1), out + 5, 5);
  void (*pointers[])(int*) = {inner::fixed<int, 7>, &inner::fixed<int, 8>};
  for (int i = 0; i < 2; ++i) pointers[i]<<<1, 1>>>(out + 6 + i);
  if (out) (*pointers[0])<<<1, 1>>>(out + 8);
  if (out) (store)<<<1,
                     1>>>(out + 8,
                          9);
  Bundle bundle{{}, out + 9, 10};
  void* arguments[] = {&bundle};
  CHECK(cudaLaunchKernel((void*)bundled, 1, 1, arguments));
  out ? store<<<1, 1>>>(out + 10, 11) : store<<<1, 1>>>(out);
  [&] { return store<<<1, 1>>>(out + 11, 12); }();
  cudaLaunchConfig_t config{1, 1};
  CHECK(cudaLaunchKernelEx(&config, store, out + 12, 13, nullptr));
  store<<<1, 1>>>(out + 13, (store<<<1, 1>>>(out + 13, -1), 14));
  return cudaDeviceSynchronize();
}
// clang-format on

namespace inner {
struct Side {
  __host__ __device__ int number() const {
#ifdef __CUDA_ARCH__
    return 1;
#else
    return 2;
#endif
  }
};
}  // namespace inner
__global__ void store_side(int* out) { *out = inner::Side().number(); }

extern "C" int sides(int* out) {
#ifndef __CUDA_ARCH__
  store_side<<<1, 1>>>(out);
#endif
  return inner::Side().number();
}

__constant__ int tens[4];
__device__ int ones[4] = {1, 2, 3, 4}, calls;
__device__ int* target;
__global__ void combine() { target[threadIdx.x] = tens[threadIdx.x] + ones[threadIdx.x], atomicAdd(&calls, 1); }

extern "C" int symbols(int* out) {
  int values[] = {10, 20, 30, 40}, count = 0;
  CHECK(cudaMemcpyToSymbol(tens, values, sizeof values));
  CHECK(cudaMemcpyToSymbol(target, &out, sizeof out));
  combine<<<1, 4>>>();
  CHECK(cudaMemcpyFromSymbol(&count, calls, sizeof count));
  return count;
}

template <int>
__global__ void __launch_bounds__(256, 2) bounded(int* ran) {
  *ran = 1;
}

extern "C" int configured(int x, int y, int z, int tx, int ty, int tz, int shared, int allowed, int* ran) {
  const auto kernel = allowed < 0 ? bounded<0> : bounded<1>;
  if (allowed >= 0 && cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed))
    return cudaGetLastError();
  kernel<<<dim3(x, y, z), dim3(tx, ty, tz), shared>>>(ran);
  return cudaGetLastError();
}

extern "C" void unchecked() { store<<<0, 1>>>(nullptr); }

extern "C" int runtime_calls() {
  int *on_card, *pinned, *managed, host[4] = {1, 2, 3, 4};
  cudaStream_t stream;
  cudaEvent_t start, end;
  float milliseconds = -1;
  CHECK(cudaMalloc(&on_card, sizeof host));
  CHECK(cudaMallocHost(&pinned, sizeof host));
  CHECK(cudaMallocManaged(&managed, sizeof(int)));
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&end));
  CHECK(cudaMemcpy(on_card, host, sizeof host, cudaMemcpyHostToDevice));
  CHECK(cudaMemset(on_card + 1, 0xff, 2 * sizeof(int)));
  CHECK(cudaEventRecord(start, stream));
  store<<<1, 1, 0, stream>>>(on_card + 2, 7);
  store<<<1, 1, 0, stream>>>(managed, 8);
  CHECK(cudaMemcpyAsync(pinned, on_card, sizeof host, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaEventRecord(end, stream));
  CHECK(cudaEventSynchronize(end));
  CHECK(cudaEventElapsedTime(&milliseconds, start, end));
  EXPECT(milliseconds >= 0 && *managed == 8 && pinned[0] == 1 && pinned[1] == -1 && pinned[2] == 7 && pinned[3] == 4);
  CHECK(cudaMemcpy2D(host, sizeof(int), on_card, 2 * sizeof(int), sizeof(int), 2, cudaMemcpyDefault));
  EXPECT(host[0] == 1 && host[1] == 7 && host[2] == 3);
  EXPECT(!strcmp(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory"));
  EXPECT(!strcmp(cudaGetErrorName(cudaErrorInvalidValue), "cudaErrorInvalidValue"));
  CHECK(cudaEventDestroy(start));
  CHECK(cudaEventDestroy(end));
  CHECK(cudaStreamDestroy(stream));
  CHECK(cudaFree(managed));
  CHECK(cudaFreeHost(pinned));
  return cudaFree(on_card);
}

__global__ void reverse(int* values) {
  const auto grid = cooperative_groups::this_grid();
  values[grid.thread_rank()] = grid.thread_rank();
  grid.sync();
  values[grid.size() + grid.thread_rank()] = values[grid.size() - 1 - grid.thread_rank()];
}

extern "C" int cooperative(int* values) {
  void* arguments[] = {&values};
  return cudaLaunchCooperativeKernel((void*)reverse, 6, 32, arguments);
}

extern "C" void bad_calls(int* codes) {
  char *small, *huge, host[8];
  cudaEvent_t event;
  float milliseconds;
  void* arguments[] = {&small};
  cudaMalloc(&small, 512), cudaEventCreate(&event);
  codes[0] = cudaMalloc(&huge, size_t{1} << 40);
  codes[1] = cudaFree(small + 1);
  codes[2] = cudaSetDevice(99);
  codes[3] = cudaMemcpy(host, small + 510, 8, cudaMemcpyDeviceToHost);
  codes[4] = cudaMemset(host, 0, 8);
  codes[5] = cudaEventElapsedTime(&milliseconds, event, event);
  codes[6] = cudaLaunchCooperativeKernel((void*)reverse, 100000, 256, arguments);
  cudaFree(small), cudaEventDestroy(event), cudaGetLastError();
}

extern "C" void properties(char* name, size_t* numbers) {
  cudaDeviceProp card;
  int device, shared;
  cudaGetDevice(&device), cudaGetDeviceProperties(&card, device);
  cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  strcpy(name, card.name);
  numbers[0] = card.totalGlobalMem, numbers[1] = card.major, numbers[2] = card.multiProcessorCount;
  numbers[3] = shared, numbers[4] = card.maxThreadsDim[2];
}

extern "C" int sort_and_scan(float* keys, float* sorted_keys, int* values, int* sorted_values, int* sums, int count) {
  void* storage = nullptr;
  size_t nbytes = 0;
  CHECK(cub::DeviceRadixSort::SortPairs(storage, nbytes, keys, sorted_keys, values, sorted_values, count));
  CHECK(cudaMalloc(&storage, nbytes += 1 << 16));
  CHECK(cub::DeviceRadixSort::SortPairs(storage, nbytes, keys, sorted_keys, values, sorted_values, count));
  CHECK(cub::DeviceScan::InclusiveSum(storage, nbytes, values, sums, count));
  CHECK(cub::DeviceReduce::Max(storage, nbytes, sorted_values, sums + count, count));
  return cudaFree(storage);
}

struct Larger {
  __device__ int operator()(int a, int b) const { return max(a, b); }
};

__global__ void block_kernel(const int* values, int* out, int count) {
  using Load = cub::BlockLoad<int, 96, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Store = cub::BlockStore<int, 96, 4, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<int, 96>;
  using Reduce = cub::BlockReduce<int, 96>;
  __shared__ union {
    Load::TempStorage load;
    Store::TempStorage store;
    Scan::TempStorage scan;
    typename Reduce::TempStorage reduce;
  } storage;
  static_assert(sizeof(Load::TempStorage) % 16 == 0 && sizeof(Store::TempStorage) >= 96 * 4 * sizeof(int));
  int items[4], total;
  Load(storage.load).Load(values, items, count, 0);
  __syncthreads();
  const int sum = Reduce(storage.reduce).Sum(items);
  __syncthreads();
  const int largest = Reduce(storage.reduce).Reduce(items[0], Larger(), 40);
  __syncthreads();
  Scan(storage.scan).ExclusiveSum(items, items, total);
  __syncthreads();
  Store(storage.store).Store(out, items, count);
  if (threadIdx.x == 0) out[count] = sum, out[count + 1] = total, out[count + 2] = largest;
}

extern "C" int block_primitives(const int* values, int* out, int count) {
  block_kernel<<<1, 96>>>(values, out, count);
  return cudaDeviceSynchronize();
}
