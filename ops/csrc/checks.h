// Argument checks, with the rules and messages of draftline_ops/checks.py. None reads device memory.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace draftline {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Dtypes = std::initializer_list<ScalarType>;

inline const Dtypes kFloats = {ScalarType::Half, ScalarType::BFloat16, ScalarType::Float};
inline const Dtypes kHalves = {ScalarType::Half, ScalarType::BFloat16};
inline const Dtypes kFloat32 = {ScalarType::Float};
inline const Dtypes kInt32 = {ScalarType::Int};
inline const Dtypes kInt64 = {ScalarType::Long};

struct Dim {
  Dim(int64_t size, bool may_be_longer = false) : size(size), may_be_longer(may_be_longer) {}
  int64_t size;
  bool may_be_longer;
};
using Shape = std::initializer_list<Dim>;

inline Dim at_least(int64_t size) { return {size, true}; }

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string describe(int64_t size) { return std::to_string(size); }
inline std::string describe(Dim dim) { return (dim.may_be_longer ? ">=" : "") + describe(dim.size); }

inline std::string describe(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Float8_e4m3fn: return "float8_e4m3fn";
    case ScalarType::Half: return "float16";
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    default: return "another dtype";
  }
}

template <typename Items>
std::string join(const Items& items, const char* separator) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + describe(item);
  return text;
}

// The default limit leaves room to add 1 in an int.
inline int check_range(const char* name, int64_t value, int64_t low,
                       int64_t high = std::numeric_limits<int>::max() - 1) {
  if (value < low || value > high) fail(name, " must be in ", low, "..", high, ", got ", value);
  return static_cast<int>(value);
}

inline Batch check_batch(int64_t num_drafts, int64_t batch_size, int64_t num_context) {
  return {check_range("numMTPModules", num_drafts, 0), check_range("batchSize", batch_size, 0),
          check_range("numContextRequest", num_context, 0, batch_size)};
}

inline bool shape_fits(const Tensor& tensor, Shape shape) {
  const auto sizes = tensor.sizes();
  // Any tensor without rows may stand for an absent kind of request.
  if (!sizes.empty() && sizes[0] == 0 && shape.begin()->size == 0) return true;
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), [](int64_t size, Dim dim) {
    return dim.may_be_longer ? size >= dim.size : size == dim.size;
  });
}

// Checks the tensors of one call, which must share the first one's GPU.
class TensorChecker {
 public:
  explicit TensorChecker(const Tensor& first) : device_(first.get_device_index()) {}

  int32_t device() const { return device_; }

  // Returns the tensor's data.
  template <typename T>
  T* check(const char* name, const Tensor& tensor, Dtypes dtypes, Shape shape,
           bool strided_rows = false) const {
    if (!tensor.is_cuda() || tensor.get_device_index() != device_) {
      fail(name, " must be on the same device as the other tensors");
    }
    const ScalarType dtype = tensor.scalar_type();
    if (std::find(dtypes.begin(), dtypes.end(), dtype) == dtypes.end()) {
      fail(name, " must have dtype ", join(dtypes, " or "), ", got ", describe(dtype));
    }
    if (!shape_fits(tensor, shape)) {
      fail(name, " must have shape [", join(shape, ", "), "], got [", join(tensor.sizes(), ", "), "]");
    }
    if (!tensor.is_contiguous() && !(strided_rows && tensor.stride(tensor.dim() - 1) == 1)) {
      fail(name, " must be contiguous", strided_rows ? " within a row" : "");
    }
    return static_cast<T*>(tensor.data_ptr());
  }

 private:
  int32_t device_;
};

}  // namespace draftline
