// What every binding needs from PyTorch's stable ABI.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "checks.h"

namespace draftline {

// Makes a GPU current for one call and finds PyTorch's stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device) : guard_(device) {
    if (aoti_torch_get_current_cuda_stream(device, &stream_) != AOTI_TORCH_SUCCESS) {
      fail("cannot get the current stream of cuda:", device);
    }
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_); }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

inline FloatType float_type(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half: return FloatType::kFloat16;
    case ScalarType::BFloat16: return FloatType::kBFloat16;
    default: return FloatType::kFloat32;
  }
}

}  // namespace draftline
