#include <cstdlib>

__global__ void fill(float* data) { data[threadIdx.x] = 1; }

extern "C" {
int add(int a, int b) { return a + b; }
void launch(float* data) { fill<<<1, 4>>>(data); }
void launch_or_exit(float* data) {
  launch(data);
  if (cudaPeekAtLastError()) std::exit(3);
}
void clear_or_throw(float* data) {
  if (cudaMemset(data, 0, 4)) throw 3;
}
cudaError_t clear(float* data) { return cudaMemset(data, 0, 4); }
int count_cards() {
  int count = 0;
  return cudaGetDeviceCount(&count) ? 0 : count;
}
}
