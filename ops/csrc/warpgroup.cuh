// Hopper's matrix instruction, which four warps issue together on operands in shared memory. It needs sm_90a.
#pragma once

#include <type_traits>

#include "common.cuh"

namespace draftline::warpgroup {

constexpr int kThreads = 4 * kWarpSize;
constexpr int kRows = 64;

template <int kCount>
__device__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ inline void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the instructions that write them behind its back.
template <int kCount>
__device__ void pin(float (&totals)[kCount]) {
#pragma unroll
  for (float& total : totals) asm volatile("" : "+f"(total)::"memory");
}

// An operand whose rows are swizzled lines of 128 bytes, so that eight of them take 1,024.
__device__ inline uint64_t describe(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define DRAFTLINE_4(at) "+f"(totals[at]), "+f"(totals[at + 1]), "+f"(totals[at + 2]), "+f"(totals[at + 3])
#define DRAFTLINE_16(at) DRAFTLINE_4(at), DRAFTLINE_4(at + 4), DRAFTLINE_4(at + 8), DRAFTLINE_4(at + 12)
#define DRAFTLINE_64(at) DRAFTLINE_16(at), DRAFTLINE_16(at + 16), DRAFTLINE_16(at + 32), DRAFTLINE_16(at + 48)
#define DRAFTLINE_TEN(tens)                                                                            \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens \
  "7, %" #tens "8, %" #tens "9, "
#define DRAFTLINE_SIXTY \
  DRAFTLINE_TEN() DRAFTLINE_TEN(1) DRAFTLINE_TEN(2) DRAFTLINE_TEN(3) DRAFTLINE_TEN(4) DRAFTLINE_TEN(5)
#define DRAFTLINE_WGMMA(type)                                                                              \
  if constexpr (kCount == 64) {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" DRAFTLINE_SIXTY         \
                 "%60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"                                           \
                 : DRAFTLINE_64(0)                                                                         \
                 : "l"(a), "l"(b));                                                                        \
  } else {                                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" DRAFTLINE_SIXTY       \
                 DRAFTLINE_TEN(6) DRAFTLINE_TEN(7) DRAFTLINE_TEN(8) DRAFTLINE_TEN(9) DRAFTLINE_TEN(10)   \
                 DRAFTLINE_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, "       \
                 "1, 1, 1, 0, 0;"                                                                        \
                 : DRAFTLINE_64(0), DRAFTLINE_64(64)                                                     \
                 : "l"(a), "l"(b)); \
  }

// totals[64, 2 * kCount] += a[64, 16] @ b[2 * kCount, 16].T
template <typename T, int kCount>
__device__ void multiply_add(float (&totals)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount == 64 || kCount == 128);
  if constexpr (std::is_same_v<T, __half>) {
    DRAFTLINE_WGMMA("f16")
  } else {
    DRAFTLINE_WGMMA("bf16")
  }
}

#undef DRAFTLINE_WGMMA
#undef DRAFTLINE_SIXTY
#undef DRAFTLINE_TEN
#undef DRAFTLINE_64
#undef DRAFTLINE_16
#undef DRAFTLINE_4

}  // namespace draftline::warpgroup
