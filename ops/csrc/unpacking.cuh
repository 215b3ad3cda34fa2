// Turns packed weights in shared memory into the tensor cores' first operand, in registers. The rule and the
// layout are those of draftline/kernels/packing.py.
#pragma once

#include <type_traits>

#include "tensor_map.h"
#include "warp_matrix.cuh"

namespace draftline {

constexpr int kTurnDepth = 2 * kDepthStep;
constexpr int kTurnParts = kTurnDepth / 16;  // A part is what one instruction multiplies.

// How a stage's codes and scales lie: [line][column][128 bytes], then [group][column][scale, perhaps zero].
struct PackedLayout {
  int line_bytes;  // Of all columns.
  int codes_bytes;
  int group_bytes;  // 0 if a column has one scale.
  bool has_zeros;
};

// Reads a warp's 8 * kHalves columns a turn at a time.
template <typename T, int kBits, int kGroup, int kHalves>
class Unpacker {
 public:
  // `column_of(half, line)` is the stage's column for the operand's line 8 * half + line. Those of a half
  // must differ modulo 8, to lie in different banks.
  template <typename ColumnOf>
  __device__ Unpacker(const PackedLayout& layout, ColumnOf column_of) : layout_(layout) {
    const unsigned lane = threadIdx.x % kWarpSize, loaded = column_of(lane % kColumns / 8, lane % 8);
    own_codes_ = loaded * kLineBytes + (lane / kColumns ^ loaded % 8) * kVectorBytes;
    for (int half = 0; half < kHalves; ++half) {
      const unsigned column = column_of(half, lane / 4);
      own_scales_[half] = layout.codes_bytes + (layout.has_zeros ? column : column / 2) * 4;
      scale_bytes_[half] = layout.has_zeros || column % 2 == 0 ? 0x1010 : 0x3232;
    }
  }

  __device__ Unpacker(const PackedLayout& layout, int first_column)
      : Unpacker(layout, [&](int half, int line) { return (first_column / 8 + half) * 8 + line; }) {}

  __device__ void start(uint32_t stage) {
    load_scales(stage, 0);
    for (int load = 0; load < kLoads; ++load) load_codes(stage, 0, load);
  }

  // After `start`, for each `part` in order, which must be a constant. It loads a turn ahead.
  __device__ __forceinline__ void unpack(int part, uint32_t (&operand)[4], uint32_t stage, int next_turn) {
    if (part == 0) {
      take_scales();
      load_scales(stage, next_turn);
    }
    convert(part, operand);
    if ((part + 1) * kLoads % kTurnParts == 0) load_codes(stage, next_turn, part * kLoads / kTurnParts);
  }

  // The same in fewer registers, for a warp that has time to wait for its loads. It needs no `start`.
  __device__ __forceinline__ void load_and_unpack(int part, uint32_t (&operand)[4], uint32_t stage,
                                                  int turn) {
    if (part == 0) load_scales(stage, turn);
    if (part * kLoads % kTurnParts == 0) load_codes(stage, turn, part * kLoads / kTurnParts);
    if (part == 0) take_scales();
    convert(part, operand);
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr int kPairs = 16 / kBits;  // In a word.
  static constexpr int kColumns = 8 * kHalves;
  static constexpr int kLoads =
      kBits * kHalves / 4;  // In a turn, which has kBits pieces of 16 bytes for each column.
  static constexpr int kGroups = kTurnDepth / kGroup;
  static constexpr uint32_t kBase = kIsHalf ? 0x64006400 : 0x43004300;  // Its last bit is worth 1.
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  // A selector's highest bit gives that byte's sign in all bits.
  __device__ static uint32_t permuted(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
  }

  __device__ __forceinline__ void convert(int part, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int pair = 2 * part + at / 2, half = at % 2, word = pair / kPairs * kHalves + half;
      if (half < kHalves) {
        operand[at] = weights(words_[word / 4][word % 4], pair % kPairs, 16 * part / kGroup, half);
      } else {
        asm("" : "=r"(operand[at]));  // Whatever the register holds goes into sums that nobody stores.
      }
    }
  }

  __device__ uint32_t weights(uint32_t word, int pair, int group, int half) const {
    Pair values;
    if constexpr (kBits == 8) {
      const uint32_t extended = permuted(word, 0, pair ? 0xB391 : 0xA280);
      values = as_pair(kIsHalf ? extended << 7 & 0xBF80BF80 : extended << 4 & 0x87F087F0);
    } else {
      uint32_t bits;  // One instruction, which the compiler does not find with two constants.
      asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(bits) : "r"(word >> 4 * pair), "n"(kBase));
      values = __hsub2(as_pair(bits), zeros_[group][half]);
    }
    const Pair scaled = __hmul2(values, scales_[group][half]);
    return reinterpret_cast<const uint32_t&>(scaled);
  }

  __device__ void take_scales() {
    for (int group = 0; group < kGroups; ++group) {
      for (int half = 0; half < kHalves; ++half) {
        const uint32_t word = scale_words_[group][half];
        Pair& scale = scales_[group][half] = as_pair(permuted(word, 0, scale_bytes_[half]));
        // 2^112, since a bfloat16's exponent has a larger bias than a float16's.
        if (kBits == 8 && !kIsHalf) scale = __hmul2(scale, as_pair(0x77807780));
        constexpr uint32_t kEight = kIsHalf ? 0x4800 : 0x4100;
        const uint32_t zero = permuted(word, kEight, layout_.has_zeros ? 0x3232 : 0x5454);
        if (kBits == 4) zeros_[group][half] = __hadd2(as_pair(zero), as_pair(kBase));
      }
    }
  }

  __device__ void load_scales(uint32_t stage, int turn) {
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t address = stage + (turn * kGroups + group) * layout_.group_bytes;
      for (int half = 0; half < kHalves; ++half) {
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(scale_words_[group][half])
                     : "r"(address + own_scales_[half])
                     : "memory");
      }
    }
  }

  __device__ void load_codes(uint32_t stage, unsigned turn, int load) {
    const uint32_t line = stage + turn * kBits / 8 * layout_.line_bytes,
                   piece = turn * kBits % 8 + 4 / kHalves * load;
    warp_matrix::load(words_[load], line + (own_codes_ ^ piece * kVectorBytes));
  }

  const PackedLayout& layout_;
  uint32_t own_codes_, own_scales_[kHalves], scale_bytes_[kHalves];
  uint32_t words_[kLoads][4], scale_words_[kGroups][kHalves];
  Pair scales_[kGroups][kHalves], zeros_[kGroups][kHalves];
};

}  // namespace draftline
