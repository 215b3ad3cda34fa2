// The Hopper instructions that only attention uses.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "warpgroup.cuh"

namespace draftline::attention {

// True in one lane of the warp.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Sixteen bytes, or as many zeros.
__device__ inline void copy_piece(uint32_t destination, const void* source, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(is_real ? kVectorBytes : 0)
               : "memory");
}

// The same, as part of a line that L2 fetches whole. It gives up first what is read once.
template <bool kIsReadOnce>
__device__ void copy_line_piece(uint32_t destination, const void* source, bool is_real) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (kIsReadOnce) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :
                 : "r"(destination), "l"(source), "r"(is_real ? kVectorBytes : 0), "l"(policy)
                 : "memory");
  } else {
    copy_piece(destination, source, is_real);
  }
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline uint2 load_shared(uint32_t address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(address) : "memory");
  return words;
}

__device__ inline void store_shared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The box of a cache's map whose corner is at that feature, head and cell. L2 gives up first what is read
// once.
template <bool kIsReadOnce>
__device__ void copy_page(uint32_t destination, const CUtensorMap& map, int feature, int head, int cell,
                          uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  // clang-format off
#define DRAFTLINE_COPY(modifier, operand)                                                                \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"        \
               modifier " [%0], [%1, {%2, %3, %4}], [%5]" operand ";"                                    \
               :                                                                                         \
               : "r"(destination), "l"(&map), "r"(feature), "r"(head), "r"(cell), "r"(barrier), "l"(policy) \
               : "memory")
  // clang-format on
  if constexpr (kIsReadOnce) {
    DRAFTLINE_COPY(".L2::cache_hint", ", %6");
  } else {
    DRAFTLINE_COPY("", "");
  }
#undef DRAFTLINE_COPY
}

// Arrives in the name of several threads.
__device__ inline void arrive_expecting(uint32_t barrier, int threads, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %2; mbarrier.arrive.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(barrier), "r"(threads), "r"(bytes)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders what was copied to shared memory before the tensor cores' reads of it.
__device__ inline void fence_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void pass_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A barrier that tells every thread whether any of them voted yes.
__device__ inline bool sync_and_vote(int barrier, int threads, bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(uint32_t{vote})
               : "memory");
  return any;
}

// Counts up to `last`, then from 0 again. It publishes the block's earlier writes, and sees other blocks'.
__device__ inline unsigned count_in(unsigned* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t in_block(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// Stores there, and counts the bytes at that block's barrier.
__device__ inline void send(uint32_t address, float2 pair, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(address), "f"(pair.x), "f"(pair.y), "r"(barrier)
               : "memory");
}

// After this the other blocks of the cluster may use this one's barriers. It orders nothing else.
__device__ inline void announce_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <typename T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Four FP8 numbers in float16, which holds them exactly.
__device__ inline uint2 widened(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; "
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

// Of two bfloat16 numbers. It saturates.
__device__ inline uint32_t as_float16(uint32_t pair) {
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(__uint_as_float(pair & 0xFFFF0000)), "f"(__uint_as_float(pair << 16)));
  return pair;
}

// An operand of swizzled 128-byte lines, whose next 64 columns start `panel_bytes` further on.
__device__ inline uint64_t describe_panels(uint32_t address, uint32_t panel_bytes) {
  return (address & 0x3FFFF) >> 4 | uint64_t{panel_bytes >> 4} << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define DRAFTLINE_4(use, at) use(sums[at]), use(sums[at + 1]), use(sums[at + 2]), use(sums[at + 3])
#define DRAFTLINE_16(use, at) \
  DRAFTLINE_4(use, at), DRAFTLINE_4(use, at + 4), DRAFTLINE_4(use, at + 8), DRAFTLINE_4(use, at + 12)
#define DRAFTLINE_32(use, at) DRAFTLINE_16(use, at), DRAFTLINE_16(use, at + 16)
#define DRAFTLINE_TEN(tens)                                                                            \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens \
  "7, %" #tens "8, %" #tens "9, "
#define DRAFTLINE_THIRTY DRAFTLINE_TEN() DRAFTLINE_TEN(1) DRAFTLINE_TEN(2)
#define DRAFTLINE_N64(type) \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" DRAFTLINE_THIRTY "%30, %31}, "
#define DRAFTLINE_N128(type)                                                                          \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" DRAFTLINE_THIRTY DRAFTLINE_TEN(3) \
      DRAFTLINE_TEN(4) DRAFTLINE_TEN(5) "%60, %61, %62, %63}, "
#define DRAFTLINE_BY_TYPE(shape, ...)        \
  if constexpr (std::is_same_v<T, __half>) { \
    asm volatile(shape("f16") __VA_ARGS__);  \
  } else {                                   \
    asm volatile(shape("bf16") __VA_ARGS__); \
  }

// sums[64, 128] = queries[64, 16] @ keys[128, 16].T, added to what was there unless it is the first.
template <typename T>
__device__ void score(float (&sums)[64], uint64_t queries, uint64_t keys, bool is_first) {
  if (is_first) {
    DRAFTLINE_BY_TYPE(DRAFTLINE_N128, "%64, %65, 0, 1, 1, 0, 0;" : DRAFTLINE_32("=f", 0),
                      DRAFTLINE_32("=f", 32) : "l"(queries), "l"(keys))
  } else {
    DRAFTLINE_BY_TYPE(DRAFTLINE_N128, "%64, %65, 1, 1, 1, 0, 0;" : DRAFTLINE_32("+f", 0),
                      DRAFTLINE_32("+f", 32) : "l"(queries), "l"(keys))
  }
}

// sums[64, 2 * kCount] += weights[64, 16] @ values[16, 2 * kCount], with the weights in registers.
template <typename T, int kCount>
__device__ void weigh(float (&sums)[kCount], const uint32_t* weights, uint64_t values) {
  if constexpr (kCount == 32) {
    DRAFTLINE_BY_TYPE(DRAFTLINE_N64,
                      "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : DRAFTLINE_32("+f", 0) : "r"(weights[0]),
                      "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values))
  } else {
    DRAFTLINE_BY_TYPE(DRAFTLINE_N128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;" : DRAFTLINE_32("+f", 0),
                      DRAFTLINE_32("+f", 32) : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]),
                      "r"(weights[3]), "l"(values))
  }
}

#undef DRAFTLINE_BY_TYPE
#undef DRAFTLINE_N128
#undef DRAFTLINE_N64
#undef DRAFTLINE_THIRTY
#undef DRAFTLINE_TEN
#undef DRAFTLINE_32
#undef DRAFTLINE_16
#undef DRAFTLINE_4

}  // namespace draftline::attention
