// What happens to two or four neighbouring columns once summed. Every operation is rounded by itself and
// the approximate instructions are spelled out, because these must match the Triton kernels to the bit.
//
// `place_of` a row, and `load` and `target_of` a cell, stand apart so that a kernel can hide their latency.
// `store` writes only a live cell, and returns its share of the next norm's sum of squares. It computes in
// any case, since a branch would keep the compiler from interleaving neighbouring cells.
#pragma once

#include <type_traits>

#include "common.cuh"
#include "product.h"

namespace draftline {

struct Cell {
  int row;
  int column;  // The first.
  int columns;

  __device__ int64_t offset() const { return int64_t{row} * columns + column; }
};

template <int kCount>
struct alignas(4 * kCount) Floats {
  __device__ float& operator[](int at) { return values[at]; }

  float values[kCount];
};

struct Nothing {};

// The inverse of a row's root mean square, if dividing by it is still due.
template <typename AnyProduct>
__device__ float row_scale(const AnyProduct& product, int64_t squares) {
  if (!product.squares) return 1.0f;
  float result;
  const float mean = __fadd_rn(__fmul_rn(__ll2float_rn(squares), product.mean_per_square), product.eps);
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(mean));
  return result;
}

__device__ inline int64_t fixed_point_square(float value) {
  return __float2ll_rz(__fadd_rn(__fmul_rn(__fmul_rn(value, value), 0x1p24f), 0.5f));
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

template <typename T, int kCount>
__device__ void store_rounded(T* address, Floats<kCount> values) {
  struct alignas(kCount * sizeof(T)) Rounded {
    decltype(rounded_pair<T>(0, 0)) pairs[kCount / 2];
  } rounded;
  for (int at = 0; at < kCount; at += 2) rounded.pairs[at / 2] = rounded_pair<T>(values[at], values[at + 1]);
  using Bits = std::conditional_t<sizeof(Rounded) == 4, uint32_t,
                                  std::conditional_t<sizeof(Rounded) == 8, uint2, uint4>>;
  *reinterpret_cast<Bits*>(address) = reinterpret_cast<const Bits&>(rounded);
}

// Those at `offset`, or `absent` for each if there is no array.
template <int kCount>
__device__ Floats<kCount> load_floats(const float* array, int64_t offset, float absent) {
  Floats<kCount> floats;
  for (float& value : floats.values) value = absent;
  if (array) floats = *reinterpret_cast<const Floats<kCount>*>(array + offset);
  return floats;
}

// Adding minus zero changes no bit.
__device__ inline Floats<2> bias_at(const Product& product, int column) {
  return load_floats<2>(product.bias, column, -0.0f);
}

__device__ inline Floats<2> addend_at(const Product& product, Cell cell) {
  return load_floats<2>(product.addend, cell.offset(), -0.0f);
}

__device__ inline Floats<2> added(Floats<2> sums, Floats<2> terms) {
  return {__fadd_rn(sums[0], terms[0]), __fadd_rn(sums[1], terms[1])};
}

template <typename Output>
__device__ Nothing place_of(const Output&, int) {
  return {};
}

template <int kCount, typename Output>
__device__ Nothing load(const Output&, Cell, Nothing) {
  return {};
}

struct PlainTarget {
  void* out;
  bool is_float32;
};

template <typename T>
__device__ PlainTarget target_of(const PlainOutput& output, Cell cell, Nothing) {
  return {static_cast<T*>(output.out) + (cell.offset() << output.is_float32), output.is_float32};
}

template <typename T, int kCount>
__device__ int64_t store(PlainTarget target, Nothing, Floats<kCount> sums, bool is_live) {
  if (is_live && target.is_float32) store_rounded(static_cast<float*>(target.out), sums);
  if (is_live && !target.is_float32) store_rounded(static_cast<T*>(target.out), sums);
  return 0;
}

__device__ inline float sigmoid(float value) {
  float decay, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(__fmul_rn(value, -1.4426950408889634f)));
  asm("div.full.f32 %0, 0f3F800000, %1;" : "=f"(result) : "f"(__fadd_rn(decay, 1.0f)));
  return result;
}

template <typename T, bool kIsGelu>
__device__ float activated(float gate, float up) {
  float opening = gate;
  if constexpr (kIsGelu) {
    opening = __fmul_rn(gate, __fadd_rn(__fmul_rn(__fmul_rn(gate, gate), 0.0713548163f), 1.5957691216f));
  }
  return __fmul_rn(__fmul_rn(gate, sigmoid(opening)), up);
}

template <typename T, bool kIsGelu>
struct GatedTarget {
  T* out;
};

template <typename T, bool kIsGelu>
__device__ GatedTarget<T, kIsGelu> target_of(const GatedOutput<kIsGelu>& output, Cell cell, Nothing) {
  return {static_cast<T*>(output.out) + Cell{cell.row, cell.column >> 1, cell.columns >> 1}.offset()};
}

template <typename T, bool kIsGelu>
__device__ int64_t store(GatedTarget<T, kIsGelu> target, Nothing, Floats<2> sums, bool is_live) {
  const T feature = rounded_pair<T>(activated<T, kIsGelu>(sums[0], sums[1]), 0).x;
  if (is_live) *target.out = feature;
  return 0;
}

template <typename T, bool kIsGelu>
__device__ int64_t store(GatedTarget<T, kIsGelu> target, Nothing, Floats<4> sums, bool is_live) {
  const Floats<2> features{activated<T, kIsGelu>(sums[0], sums[1]), activated<T, kIsGelu>(sums[2], sums[3])};
  if (is_live) store_rounded(target.out, features);
  return 0;
}

template <int kCount>
struct ResidualInputs {
  Floats<kCount> old_residual, gain;
};

template <int kCount>
__device__ ResidualInputs<kCount> load(const ResidualOutput& output, Cell cell, Nothing) {
  return {load_floats<kCount>(output.old_residual, cell.offset(), -0.0f),
          load_floats<kCount>(output.gain, cell.column, 1.0f)};
}

template <typename T>
struct ResidualTarget {
  T* out;
  float* residual;
};

template <typename T>
__device__ ResidualTarget<T> target_of(const ResidualOutput& output, Cell cell, Nothing) {
  return {static_cast<T*>(output.values) + cell.offset(), output.residual + cell.offset()};
}

template <typename T, int kCount>
__device__ int64_t store(ResidualTarget<T> target, ResidualInputs<kCount> inputs, Floats<kCount> sums,
                         bool is_live) {
  Floats<kCount> values;
  int64_t squares = 0;
  for (int at = 0; at < kCount; ++at) {
    sums[at] = __fadd_rn(sums[at], inputs.old_residual[at]);
    values[at] = __fmul_rn(sums[at], inputs.gain[at]);
    squares += fixed_point_square(sums[at]);
  }
  if (is_live) store_rounded(target.out, values);
  if (is_live) store_rounded(target.residual, sums);
  return squares & -int64_t{is_live};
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

// The cosine and sine of each pair's angle.
template <int kCount>
__device__ Floats<kCount> load(const AttentionOutput& output, Cell cell, CachePlace place) {
  const float* turns = output.rope_table + unsigned(cell.column) % output.head_size;
  return *reinterpret_cast<const Floats<kCount>*>(turns + int64_t{place.rope_row} * output.head_size);
}

template <typename T>
struct AttentionTarget {
  T* out;
  bool is_value;
};

template <typename T>
__device__ AttentionTarget<T> target_of(const AttentionOutput& output, Cell cell, CachePlace place) {
  const int query_size = cell.columns - 2 * output.kv_size, kv_column = cell.column - query_size;
  const bool is_query = kv_column < 0, is_value = kv_column >= output.kv_size;
  T* const column = is_query   ? static_cast<T*>(output.queries) + cell.column
                    : is_value ? static_cast<T*>(output.values) + (kv_column - output.kv_size)
                               : static_cast<T*>(output.keys) + kv_column;
  const int row = is_query ? cell.row : place.entry, width = is_query ? query_size : output.kv_size;
  return {column + int64_t{row} * width, is_value};
}

template <typename T, int kCount>
__device__ int64_t store(AttentionTarget<T> target, Floats<kCount> turns, Floats<kCount> sums, bool is_live) {
  for (int at = 0; at < kCount && !target.is_value; at += 2) {
    const float first = sums[at], second = sums[at + 1], cosine = turns[at], sine = turns[at + 1];
    sums[at] = __fsub_rn(__fmul_rn(first, cosine), __fmul_rn(second, sine));
    sums[at + 1] = __fadd_rn(__fmul_rn(second, cosine), __fmul_rn(first, sine));
  }
  if constexpr (std::is_same_v<T, __half>) {  // The twin of `cacheable` in draftline/kernels/gpu/rows.py.
    for (float& sum : sums.values) sum = target.is_value ? fminf(fmaxf(sum, -65504.0f), 65504.0f) : sum;
  }
  if (is_live) store_rounded(target.out, sums);
  return 0;
}

// The residual's product reads no normed rows. The others load only the pass's layout, which is ready early.
template <typename Output>
constexpr bool kIsResidual = std::is_same_v<Output, ResidualOutput>;

}  // namespace draftline
