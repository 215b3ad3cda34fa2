// The matrix instructions that one warp issues by itself. They give the same bits as a warpgroup's.
#pragma once

#include <type_traits>

#include "common.cuh"

namespace draftline::warp_matrix {

// Four matrices of 8 rows by 16 bytes, from shared memory. Lane 8m + r gives the address of row r of matrix
// m, and lane 4r + t gets word t of row r of each.
__device__ inline void load(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// totals[16, 8] += a[16, 16] @ b[8, 16].T
template <typename T>
__device__ void multiply_add(float* totals, const uint32_t (&a)[4], const uint32_t* b) {
  // clang-format off
#define DRAFTLINE_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
      : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  // clang-format on
  if constexpr (std::is_same_v<T, __half>) {
    DRAFTLINE_MMA("f16");
  } else {
    DRAFTLINE_MMA("bf16");
  }
#undef DRAFTLINE_MMA
}

}  // namespace draftline::warp_matrix
