// Turns packed weights in shared memory into the tensor cores' operand, in registers. The rule and the layout
// are those of draftline/kernels/packing.py.
#pragma once

#include <type_traits>

#include "tensor_map.h"
#include "thin_epilogue.cuh"

namespace draftline {

constexpr int kTurnDepth = 2 * kDepthStep;

// How a stage's codes and scales lie: [line][column][128 bytes], then [group][column][scale, perhaps zero].
struct PackedStage {
  int line_bytes;  // Of all columns.
  int codes_bytes;
  int group_bytes;  // 0 if a column has one scale.
  bool has_zeros;
};

// A warp's reader. It takes 8 * kHalves columns a turn at a time, in two steps, and loads each step a turn
// ahead.
template <typename T, int kBits, int kGroup, int kHalves>
class Unpacker {
 public:
  using Operand = uint32_t[4][4];  // For each of a step's instructions.

  __device__ Unpacker(const PackedStage& layout, int first_column) : layout_(layout) {
    const int lane = threadIdx.x % kWarpSize, column = first_column + lane / 4;
    own_codes_ = (first_column + lane % kColumns) * kLineBytes + (lane / kColumns ^ lane % 8) * kVectorBytes;
    own_scales_ = layout.codes_bytes + (layout.has_zeros ? column : column / 2) * 4;
    scale_bytes_ = layout.has_zeros || column % 2 == 0 ? 0x1010 : 0x3232;
  }

  __device__ void start(uint32_t stage) {
    load_scales(stage, 0);
    for (int step = 0; step < 2; ++step) load_codes(stage, 0, step);
  }

  template <int kStep>
  __device__ __forceinline__ void unpack(Operand& operand, uint32_t stage, int next_turn) {
    if (kStep == 0) {
      take_scales();
      load_scales(stage, next_turn);
    }
#pragma unroll
    for (int at = 0; at < 8; ++at) {  // Eight inputs of the step each.
      const int group = (kStep * kDepthStep + 8 * at) / kGroup;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t& pair = operand[at / 2][at % 2 * 2 + half];
        if (half < kHalves) {
          pair = weights(words_[kStep][at / kPairs * kHalves + half], at % kPairs, group, half);
        } else {
          asm volatile("" : "=r"(pair));  // Whatever the register holds goes into sums that nobody stores.
        }
      }
    }
    load_codes(stage, next_turn, kStep);
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr int kColumns = 8 * kHalves;
  static constexpr int kPairs = 16 / kBits;  // In a word.
  static constexpr int kStepPieces = kBits / 2;
  static constexpr int kStepWords = kStepPieces * kHalves;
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
        Pair& scale = scales_[group][half] = as_pair(permuted(word, 0, scale_bytes_));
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
      const uint32_t address = stage + own_scales_ + (turn * kGroups + group) * layout_.group_bytes;
      for (int half = 0; half < kHalves; ++half) {
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(scale_words_[group][half])
                     : "r"(address + half * (layout_.has_zeros ? 32 : 16))
                     : "memory");
      }
    }
  }

  __device__ void load_codes(uint32_t stage, unsigned turn, int step) {
    const unsigned piece = turn * kBits % 8 + step * kStepPieces;
    const uint32_t line = stage + turn * kBits / 8 * layout_.line_bytes;
    for (int word = 0; word < kStepWords; word += 4) {
      const uint32_t address = line + (own_codes_ ^ (piece + word / kHalves) * kVectorBytes);
      uint32_t* words = words_[step] + word;
      if constexpr (kStepWords == 2) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1])
                     : "r"(address)
                     : "memory");
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
      }
    }
  }

  const PackedStage& layout_;
  uint32_t own_codes_, own_scales_, scale_bytes_;
  uint32_t words_[2][kStepWords], scale_words_[kGroups][kHalves];
  Pair scales_[kGroups][kHalves], zeros_[kGroups][kHalves];
};

}  // namespace draftline
