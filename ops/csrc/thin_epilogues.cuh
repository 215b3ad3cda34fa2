// What happens to a pair of neighbouring columns once it is summed. Every operation is rounded by itself and
// the approximate instructions are spelled out, because these must match the Triton kernels to the bit.
//
// `load` runs before the product, so that its latency is hidden. `store` returns the pair's share of the next
// norm's sum of squares.
#pragma once

#include <type_traits>

#include "common.cuh"
#include "thin_product.h"

namespace draftline {

struct Cell {
  int row;
  int column;  // Even.
  int columns;

  __device__ int64_t offset() const { return int64_t{row} * columns + column; }
};

struct Nothing {};

__device__ inline float inverse_rms(int64_t squares, float mean_per_square, float eps) {
  float result;
  const float mean = __fadd_rn(__fmul_rn(__ll2float_rn(squares), mean_per_square), eps);
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(mean));
  return result;
}

__device__ inline int64_t fixed_point_square(float value) {
  return __float2ll_rz(__fadd_rn(__fmul_rn(__fmul_rn(value, value), 0x1p24f), 0.5f));
}

template <typename T>
__device__ T narrow(float value) {
  return T(std::is_same_v<T, __half> ? fminf(fmaxf(value, -65504.0f), 65504.0f) : value);
}

template <typename T>
__device__ void store_pair(void* base, int64_t offset, T first, T second) {
  struct alignas(2 * sizeof(T)) Pair {
    T first, second;
  };
  *reinterpret_cast<Pair*>(static_cast<T*>(base) + offset) = {first, second};
}

__device__ inline float2 load_pair(const float* address) { return *reinterpret_cast<const float2*>(address); }

template <typename Output>
__device__ Nothing load(const Output&, Cell) {
  return {};
}

template <typename T>
__device__ int64_t store(const PlainOutput& output, Cell cell, Nothing, float first, float second) {
  if (output.is_float32) {
    store_pair(output.out, cell.offset(), first, second);
  } else {
    store_pair(output.out, cell.offset(), T(first), T(second));
  }
  return 0;
}

template <typename T>
__device__ int64_t store(const GatedOutput& output, Cell cell, Nothing, float gate, float up) {
  float decay, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(__fmul_rn(gate, -1.4426950408889634f)));
  asm("div.full.f32 %0, 0f3F800000, %1;" : "=f"(sigmoid) : "f"(__fadd_rn(decay, 1.0f)));
  static_cast<T*>(output.out)[cell.offset() / 2] = narrow<T>(__fmul_rn(__fmul_rn(gate, sigmoid), up));
  return 0;
}

struct ResidualInputs {
  float2 old_residual, gain;
};

__device__ inline ResidualInputs load(const ResidualOutput& output, Cell cell) {
  return {output.old_residual ? load_pair(output.old_residual + cell.offset()) : float2{-0.0f, -0.0f},
          output.gain ? load_pair(output.gain + cell.column) : float2{1.0f, 1.0f}};
}

template <typename T>
__device__ int64_t store(const ResidualOutput& output, Cell cell, ResidualInputs inputs, float first,
                         float second) {
  first = __fadd_rn(first, inputs.old_residual.x);
  second = __fadd_rn(second, inputs.old_residual.y);
  store_pair(output.residual, cell.offset(), first, second);
  store_pair(output.values, cell.offset(), narrow<T>(__fmul_rn(first, inputs.gain.x)),
             narrow<T>(__fmul_rn(second, inputs.gain.y)));
  if (cell.column == 0) output.zeros[cell.row] = 0;
  return fixed_point_square(first) + fixed_point_square(second);
}

struct AttentionInputs {
  float2 turn;
  int position, block;
};

__device__ inline AttentionInputs load(const AttentionOutput& output, Cell cell) {
  const int position = output.positions[cell.row];
  const int64_t rope_row = output.rope_rows[cell.row], slot = output.slots[cell.row];
  return {load_pair(output.rope_table + rope_row * output.head_size + cell.column % output.head_size),
          position, output.block_table[slot * output.blocks + max(position, 0) / kThinPage]};
}

template <typename T>
__device__ int64_t store(const AttentionOutput& output, Cell cell, AttentionInputs inputs, float first,
                         float second) {
  const int query_size = cell.columns - 2 * output.kv_size, kv_column = cell.column - query_size;
  const auto [cosine, sine] = inputs.turn;
  const T turned_first(__fsub_rn(__fmul_rn(first, cosine), __fmul_rn(second, sine)));
  const T turned_second(__fadd_rn(__fmul_rn(second, cosine), __fmul_rn(first, sine)));
  if (kv_column < 0) {
    store_pair(output.queries, int64_t{cell.row} * query_size + cell.column, turned_first, turned_second);
  } else if (inputs.position >= 0) {
    const int64_t entry = (int64_t{inputs.block} * kThinPage + inputs.position % kThinPage) * output.kv_size;
    if (kv_column < output.kv_size) {
      store_pair(output.keys, entry + kv_column, turned_first, turned_second);
    } else {
      store_pair(output.values, entry + kv_column - output.kv_size, T(first), T(second));
    }
  }
  return 0;
}

// Whether `load` reads only the pass's layout, which is ready before the previous kernel ends.
template <typename Output>
constexpr bool kLoadsEarly = !std::is_same_v<Output, ResidualOutput>;

}  // namespace draftline
