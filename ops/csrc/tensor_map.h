// Describes a 16-bit matrix to Hopper's copy engine.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "product.h"

namespace draftline {

constexpr int kLineBytes = 2 * kDepthStep;

struct Maps {
  CUtensorMap weight, x;
};

// Whatever a box covers beyond the tensor reads as zeros. Within eight rows a line's 16-byte pieces are
// swizzled, which spreads them over the banks of shared memory.
inline CUtensorMap swizzled_map(const void* tensor, const cuuint64_t (&sizes)[3],
                                const cuuint64_t (&strides)[2], const cuuint32_t (&box)[3],
                                CUtensorMapL2promotion promotion,
                                CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  // Looked up here so that the library links on hosts without a driver.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const cuuint32_t dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(tensor), sizes, strides, box, dense,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("cannot map a matrix: CUDA error " + std::to_string(result));
  return map;
}

// Sees a [rows, depth] matrix as [step][row][line].
inline CUtensorMap map_of(const void* matrix, int rows, int depth, int box_rows, int box_steps) {
  const cuuint64_t sizes[] = {kDepthStep, cuuint64_t(rows), cuuint64_t(depth / kDepthStep)};
  const cuuint64_t strides[] = {2 * cuuint64_t(depth), kLineBytes};
  const cuuint32_t box[] = {kDepthStep, cuuint32_t(box_rows), cuuint32_t(box_steps)};
  return swizzled_map(matrix, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace draftline
