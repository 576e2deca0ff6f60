// The feature kernel on a GPU: a team is one block. The launch neither allocates nor waits, so it can be
// captured in a CUDA graph.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "high_order_features.h"

namespace astm::features {
namespace {

constexpr int kThreads = 512, kWarp = 32;

// The loops have few rounds, and unrolling them only multiplies the time to compile.
struct Block {
  template <class F>
  __device__ void each(int rows, int columns, F f) const {
    const unsigned cells = rows * columns;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < cells; i += kThreads) f(i / columns, i % columns);
  }

  template <class F>
  __device__ float mean(int64_t rows, int columns, F f) const {
    double total = 0, count = 0;
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < rows * columns; i += kThreads) {
      const float value = f(i / columns, i % columns);
      total += or_zero(value);
      count += value == value;
    }
    const auto add = [](double a, double b) { return a + b; };
    total = reduce(total, add);
    return total / reduce(count, add);
  }

  template <class F>
  __device__ int64_t max(int64_t n, F f) const {
    const auto larger = [](long long a, long long b) { return a > b ? a : b; };
    long long best = 0;
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < n; i += kThreads) best = larger(best, f(i));
    return reduce(best, larger);
  }

  __device__ void sync() const { __syncthreads(); }

  // Every thread gets the same bits, so a branch on the result never splits the block.
  template <class T, class Merge>
  __device__ static T reduce(T value, Merge merge) {
    __shared__ T by_warp[kThreads / kWarp];
    for (int step = kWarp / 2; step; step /= 2) value = merge(value, __shfl_down_sync(~0u, value, step));
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = by_warp[0];
    for (int warp = 1; warp < kThreads / kWarp; ++warp) value = merge(value, by_warp[warp]);
    __syncthreads();
    return value;
  }
};

__global__ void __launch_bounds__(kThreads) high_order_features(const __grid_constant__ Params params) {
  run(params, Block{}, blockIdx.x);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("high_order_features: ") + cudaGetErrorString(status));
  }
}

}  // namespace

// Null if the kernel loads on `device`. It does not where the driver is older than the compiler.
const char* why_not(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, high_order_features);
  cudaGetLastError();  // so that no later launch reports it
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

void launch_on_gpu(const Params& params, int device, uintptr_t stream) {
  check(cudaSetDevice(device));  // this module has its own copy of the runtime
  high_order_features<<<params.teams, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(params);
  check(cudaGetLastError());
}

}  // namespace astm::features
