// What happens to a pair of neighbouring columns once it is summed. Every operation is rounded by itself and
// the approximate instructions are spelled out, because these must match the Triton kernels to the bit.
//
// `place_of` a row and `load` of a pair stand apart from `store` so that a kernel can hide their latency.
// `store` writes only a live pair, and returns its share of the next norm's sum of squares. It computes in
// any case, since a branch would keep the compiler from interleaving neighbouring pairs.
#pragma once

#include <type_traits>

#include "common.cuh"
#include "product.h"

namespace draftline {

struct Cell {
  int row;
  int column;  // Even.
  int columns;

  __device__ int64_t offset() const { return int64_t{row} * columns + column; }
};

struct Nothing {};

// The inverse of a row's root mean square, if dividing by it is still due.
__device__ inline float row_scale(const Product& product, int64_t squares) {
  if (!product.squares) return 1.0f;
  float result;
  const float mean = __fadd_rn(__fmul_rn(__ll2float_rn(squares), product.mean_per_square), product.eps);
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(mean));
  return result;
}

__device__ inline int64_t fixed_point_square(float value) {
  return __float2ll_rz(__fadd_rn(__fmul_rn(__fmul_rn(value, value), 0x1p24f), 0.5f));
}

template <typename T>
__device__ float clamped(float value) {
  return std::is_same_v<T, __half> ? fminf(fmaxf(value, -65504.0f), 65504.0f) : value;
}

// Rounding two at once takes a faster instruction than rounding one.
template <typename T>
__device__ auto rounded_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return __floats2half2_rn(first, second);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __floats2bfloat162_rn(first, second);
  } else {
    return float2{first, second};
  }
}

template <typename T>
__device__ void store_pair(void* base, int64_t offset, float first, float second) {
  using Pair = decltype(rounded_pair<T>(0, 0));
  *reinterpret_cast<Pair*>(static_cast<T*>(base) + offset) = rounded_pair<T>(first, second);
}

__device__ inline float2 load_pair(const float* address) { return *reinterpret_cast<const float2*>(address); }

// Adding minus zero changes no bit.
__device__ inline float2 bias_at(const Product& product, Cell cell) {
  return product.bias ? load_pair(product.bias + cell.column) : float2{-0.0f, -0.0f};
}

template <typename Output>
__device__ Nothing place_of(const Output&, int) {
  return {};
}

template <typename Output>
__device__ Nothing load(const Output&, Cell, Nothing) {
  return {};
}

template <typename T>
__device__ int64_t store(const PlainOutput& output, Cell cell, Nothing, float first, float second,
                         bool is_live) {
  if (is_live && output.is_float32) store_pair<float>(output.out, cell.offset(), first, second);
  if (is_live && !output.is_float32) store_pair<T>(output.out, cell.offset(), first, second);
  return 0;
}

template <typename T>
__device__ int64_t store(const GatedOutput& output, Cell cell, Nothing, float gate, float up, bool is_live) {
  float decay, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(__fmul_rn(gate, -1.4426950408889634f)));
  asm("div.full.f32 %0, 0f3F800000, %1;" : "=f"(sigmoid) : "f"(__fadd_rn(decay, 1.0f)));
  const Cell halved{cell.row, cell.column >> 1, cell.columns >> 1};
  const float activated = clamped<T>(__fmul_rn(__fmul_rn(gate, sigmoid), up));
  if (is_live) static_cast<T*>(output.out)[halved.offset()] = rounded_pair<T>(activated, 0).x;
  return 0;
}

struct ResidualInputs {
  float2 old_residual, gain;
};

__device__ inline ResidualInputs load(const ResidualOutput& output, Cell cell, Nothing) {
  return {output.old_residual ? load_pair(output.old_residual + cell.offset()) : float2{-0.0f, -0.0f},
          output.gain ? load_pair(output.gain + cell.column) : float2{1.0f, 1.0f}};
}

template <typename T>
__device__ int64_t store(const ResidualOutput& output, Cell cell, ResidualInputs inputs, float first,
                         float second, bool is_live) {
  first = __fadd_rn(first, inputs.old_residual.x);
  second = __fadd_rn(second, inputs.old_residual.y);
  if (is_live) {
    store_pair<float>(output.residual, cell.offset(), first, second);
    store_pair<T>(output.values, cell.offset(), clamped<T>(__fmul_rn(first, inputs.gain.x)),
                  clamped<T>(__fmul_rn(second, inputs.gain.y)));
  }
  return is_live ? fixed_point_square(first) + fixed_point_square(second) : 0;
}

// Once for a row's share of a tile, whose first column is given.
__device__ inline void finish_row(const ResidualOutput& output, int row, int first_column, int64_t squares) {
  if (output.gain) atomicAdd(reinterpret_cast<unsigned long long*>(output.squares) + row, squares);
  if (first_column == 0) output.zeros[row] = 0;
}

struct CachePlace {
  int rope_row;
  int entry;  // Padding goes to block 0, which belongs to nobody.
};

__device__ inline CachePlace place_of(const AttentionOutput& output, int row) {
  const int position = output.positions[row];
  const int block = output.block_table[int64_t{output.slots[row]} * output.blocks + max(position, 0) / kPage];
  return {output.rope_rows[row], position < 0 ? 0 : block * kPage + position % kPage};
}

struct AttentionInputs {
  float2 turn;
  int entry;
};

__device__ inline AttentionInputs load(const AttentionOutput& output, Cell cell, CachePlace place) {
  const float* turns = output.rope_table + cell.column % output.head_size;
  return {load_pair(turns + int64_t{place.rope_row} * output.head_size), place.entry};
}

template <typename T>
__device__ int64_t store(const AttentionOutput& output, Cell cell, AttentionInputs inputs, float first,
                         float second, bool is_live) {
  const int query_size = cell.columns - 2 * output.kv_size, kv_column = cell.column - query_size;
  const bool is_query = kv_column < 0, is_value = kv_column >= output.kv_size;
  T* const column = is_query   ? static_cast<T*>(output.queries) + cell.column
                    : is_value ? static_cast<T*>(output.values) + (kv_column - output.kv_size)
                               : static_cast<T*>(output.keys) + kv_column;
  const int row = is_query ? cell.row : inputs.entry, width = is_query ? query_size : output.kv_size;
  const auto [cosine, sine] = inputs.turn;
  const float turned_first = __fsub_rn(__fmul_rn(first, cosine), __fmul_rn(second, sine));
  const float turned_second = __fadd_rn(__fmul_rn(second, cosine), __fmul_rn(first, sine));
  if (is_live) {
    store_pair<T>(column, int64_t{row} * width, is_value ? first : turned_first,
                  is_value ? second : turned_second);
  }
  return 0;
}

// Whether `load` reads only the pass's layout, which is ready before the previous kernel ends.
template <typename Output>
constexpr bool kLoadsEarly = !std::is_same_v<Output, ResidualOutput>;

}  // namespace draftline
