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

// Sees a [rows, depth] matrix as [step][row][line]. Whatever a box covers beyond it reads as zeros. Within
// eight rows a line's 16-byte pieces are swizzled, which spreads them over the banks of shared memory.
inline CUtensorMap map_of(const void* matrix, int rows, int depth, int box_rows, int box_steps, int promotion = 3) {
  // Looked up here so that the library links on hosts without a driver.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {kDepthStep, cuuint64_t(rows), cuuint64_t(depth / kDepthStep)};
  const cuuint64_t strides[] = {2 * cuuint64_t(depth), kLineBytes};
  const cuuint32_t box[] = {kDepthStep, cuuint32_t(box_rows), cuuint32_t(box_steps)}, dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(matrix), sizes, strides, box, dense,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CUtensorMapL2promotion(promotion),
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("cannot map a matrix: CUDA error " + std::to_string(result));
  return map;
}

}  // namespace draftline
