// Helpers that several kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace draftline {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kVectorBytes = 16;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Every lane must call, and every lane gets the result.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Calls `body` with a value of the C++ type that `type` names.
template <typename Body>
void with_float_type(FloatType type, Body body) {
  switch (type) {
    case FloatType::kFloat16: return body(__half{});
    case FloatType::kBFloat16: return body(__nv_bfloat16{});
    case FloatType::kFloat32: return body(float{});
  }
}

inline void check_launch(const char* kernel) {
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("cannot launch ") + kernel + ": " + cudaGetErrorString(error));
  }
}

}  // namespace draftline
