// Hopper's matrix instruction, which four warps issue together. It needs sm_90a.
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

// Keeps the making of an operand ahead of its batch.
__device__ inline void pin(uint32_t (&operand)[4]) {
#pragma unroll
  for (uint32_t& word : operand) asm volatile("" : "+r"(word));
}

// An operand whose rows are swizzled lines of 128 bytes, so that eight of them take 1,024.
__device__ inline uint64_t describe(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

constexpr int kColumnStep = 16;
constexpr int kMaxColumns = 256;

// A thread's sums. An instruction of fewer columns uses the first of them.
using Totals = float[kMaxColumns / 2];

// clang-format off
#define DRAFTLINE_4(at) "+f"(totals[at]), "+f"(totals[at + 1]), "+f"(totals[at + 2]), "+f"(totals[at + 3])
#define DRAFTLINE_8(at) DRAFTLINE_4(at), DRAFTLINE_4(at + 4)
#define DRAFTLINE_16(at) DRAFTLINE_8(at), DRAFTLINE_8(at + 8)
#define DRAFTLINE_32(at) DRAFTLINE_16(at), DRAFTLINE_16(at + 16)
#define DRAFTLINE_48(at) DRAFTLINE_32(at), DRAFTLINE_16(at + 32)
#define DRAFTLINE_64(at) DRAFTLINE_32(at), DRAFTLINE_32(at + 32)
#define DRAFTLINE_SUMS_8 "%0, %1, %2, %3"
#define DRAFTLINE_SUMS_16 DRAFTLINE_SUMS_8 ", %4, %5, %6, %7"
#define DRAFTLINE_SUMS_32 DRAFTLINE_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DRAFTLINE_SUMS_48 DRAFTLINE_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define DRAFTLINE_SUMS_64 DRAFTLINE_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define DRAFTLINE_SUMS_80 DRAFTLINE_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define DRAFTLINE_SUMS_96 DRAFTLINE_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define DRAFTLINE_SUMS_112 DRAFTLINE_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define DRAFTLINE_SUMS_128 DRAFTLINE_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define DRAFTLINE_SUMS_144 DRAFTLINE_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define DRAFTLINE_SUMS_160 DRAFTLINE_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define DRAFTLINE_SUMS_176 DRAFTLINE_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define DRAFTLINE_SUMS_192 DRAFTLINE_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define DRAFTLINE_SUMS_208 DRAFTLINE_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define DRAFTLINE_SUMS_224 DRAFTLINE_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define DRAFTLINE_SUMS_240 DRAFTLINE_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define DRAFTLINE_SUMS_256 DRAFTLINE_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define DRAFTLINE_WGMMA(columns, type)                                                    \
  if constexpr (kColumns == columns)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" \
               DRAFTLINE_SUMS_##columns "}, %128, %129, 1, 1, 1, 0, 0;"                   \
               : DRAFTLINE_64(0), DRAFTLINE_64(64)                                        \
               : "l"(a), "l"(b));
#define DRAFTLINE_ANY_WGMMA(type)                                                                             \
  DRAFTLINE_WGMMA(16, type) DRAFTLINE_WGMMA(32, type) DRAFTLINE_WGMMA(48, type) DRAFTLINE_WGMMA(64, type)     \
  DRAFTLINE_WGMMA(80, type) DRAFTLINE_WGMMA(96, type) DRAFTLINE_WGMMA(112, type) DRAFTLINE_WGMMA(128, type)   \
  DRAFTLINE_WGMMA(144, type) DRAFTLINE_WGMMA(160, type) DRAFTLINE_WGMMA(176, type) DRAFTLINE_WGMMA(192, type) \
  DRAFTLINE_WGMMA(208, type) DRAFTLINE_WGMMA(224, type) DRAFTLINE_WGMMA(240, type) DRAFTLINE_WGMMA(256, type) \
  DRAFTLINE_WGMMA(8, type)
#define DRAFTLINE_WGMMA_OF_REGISTERS(columns, type, inputs, ...)                          \
  if constexpr (kColumns == columns)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" \
               DRAFTLINE_SUMS_##columns "}, " inputs ", 1, 1, 1, 0;"                      \
               : __VA_ARGS__                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#define DRAFTLINE_ANY_WGMMA_OF_REGISTERS(type)                                                           \
  DRAFTLINE_WGMMA_OF_REGISTERS(8, type, "{%4, %5, %6, %7}, %8", DRAFTLINE_4(0))                          \
  DRAFTLINE_WGMMA_OF_REGISTERS(16, type, "{%8, %9, %10, %11}, %12", DRAFTLINE_4(0), DRAFTLINE_4(4))      \
  DRAFTLINE_WGMMA_OF_REGISTERS(32, type, "{%16, %17, %18, %19}, %20", DRAFTLINE_16(0))                   \
  DRAFTLINE_WGMMA_OF_REGISTERS(64, type, "{%32, %33, %34, %35}, %36", DRAFTLINE_16(0), DRAFTLINE_16(16)) \
  DRAFTLINE_WGMMA_OF_REGISTERS(96, type, "{%48, %49, %50, %51}, %52", DRAFTLINE_48(0))                   \
  DRAFTLINE_WGMMA_OF_REGISTERS(112, type, "{%56, %57, %58, %59}, %60", DRAFTLINE_48(0), DRAFTLINE_8(48)) \
  DRAFTLINE_WGMMA_OF_REGISTERS(128, type, "{%64, %65, %66, %67}, %68", DRAFTLINE_64(0))                  \
  DRAFTLINE_WGMMA_OF_REGISTERS(144, type, "{%72, %73, %74, %75}, %76", DRAFTLINE_64(0), DRAFTLINE_8(64))
// clang-format on

// totals[64, kColumns] += a[64, 16] @ b[kColumns, 16].T
template <typename T, int kColumns>
__device__ void multiply_add(Totals& totals, uint64_t a, uint64_t b) {
  static_assert(kColumns == 8 || (kColumns % kColumnStep == 0 && kColumns <= kMaxColumns));
  if constexpr (std::is_same_v<T, __half>) {
    DRAFTLINE_ANY_WGMMA("f16")
  } else {
    DRAFTLINE_ANY_WGMMA("bf16")
  }
}

// The same with `a` in registers. Lane 4g + t holds the columns 2t and 2t + 1 of its warp's rows g and g + 8,
// then the two that are eight further on.
template <typename T, int kColumns>
__device__ void multiply_add(float (&totals)[kColumns / 2], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kColumns <= 144 && (kColumns < 96 ? (kColumns & (kColumns - 1)) == 0 : kColumns % 16 == 0));
  if constexpr (std::is_same_v<T, __half>) {
    DRAFTLINE_ANY_WGMMA_OF_REGISTERS("f16")
  } else {
    DRAFTLINE_ANY_WGMMA_OF_REGISTERS("bf16")
  }
}

#undef DRAFTLINE_ANY_WGMMA_OF_REGISTERS
#undef DRAFTLINE_WGMMA_OF_REGISTERS
#undef DRAFTLINE_ANY_WGMMA
#undef DRAFTLINE_WGMMA
#undef DRAFTLINE_64
#undef DRAFTLINE_48
#undef DRAFTLINE_32
#undef DRAFTLINE_16
#undef DRAFTLINE_8
#undef DRAFTLINE_4

}  // namespace draftline::warpgroup
