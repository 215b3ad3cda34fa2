// Attention's arithmetic outside the tensor cores. Every rounding is spelt out, so that the compiler fuses
// nothing in one kernel that it leaves apart in another.
#pragma once

#include "attention.h"
#include "attention_instructions.cuh"

namespace draftline::attention {

constexpr float kNothing = -1e30f;  // The maximum of no scores. Unlike -inf it can be subtracted from itself.

// A query's softmax over some keys: the largest score, and the sum of the weights relative to it.
struct Softmax {
  float peak = kNothing, mass = 0;
};

// Folds a later part into a result. If either has seen nothing, the outcome is exactly the other.
struct Fold {
  __device__ Fold(Softmax& result, Softmax part) {
    const float peak = fmaxf(result.peak, part.peak);
    old = power_of_two(__fsub_rn(result.peak, peak)), added = power_of_two(__fsub_rn(part.peak, peak));
    result = {peak, (*this)(result.mass, part.mass)};
  }

  __device__ float operator()(float total, float part) const {
    return __fmaf_rn(total, old, __fmul_rn(part, added));
  }

  float old, added;
};

__device__ inline float inverse_mass(Softmax softmax) {
  return softmax.mass > 0 ? reciprocal(softmax.mass) : 0;
}

// Four neighbouring lanes hold a row of a product, each two of every eight columns. A thread has two rows.
__device__ constexpr int cell(int row, int number) { return number / 2 * 4 + 2 * row + number % 2; }

// One row's results so far: for the segment in hand, whose mass is this thread's share, and for those before.
template <int kCells>
struct Row {
  Softmax segment, folded;
  float totals[kCells / 2] = {};

  // `limit` is the last key that the row may see, counted from this thread's first.
  __device__ static void hide(float (&scores)[kSpan / 2], int row, int limit) {
#pragma unroll
    for (int number = 0; number < kSpan / 4; ++number) {
      if (number / 2 * 8 + number % 2 > limit) scores[cell(row, number)] = -INFINITY;
    }
  }

  __device__ static void hide_before(float (&scores)[kSpan / 2], int row, int first) {
#pragma unroll
    for (int number = 0; number < kSpan / 4; ++number) {
      if (number / 2 * 8 + number % 2 < first) scores[cell(row, number)] = -INFINITY;
    }
  }

  // Turns a span's scores into weights, and brings the segment's sums to their scale.
  template <typename T>
  __device__ void absorb(const float (&scores)[kSpan / 2], int row, float scale,
                         uint32_t (&weights)[kSpan / 4], float (&sums)[kCells]) {
    float tops[4];
#pragma unroll
    for (int number = 0; number < kSpan / 4; ++number) {
      const float score = scores[cell(row, number)];
      tops[number % 4] = number < 4 ? score : fmaxf(tops[number % 4], score);
    }
    float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    const float peak = fmaxf(segment.peak, __fmul_rn(top, scale));
    const float old = power_of_two(__fsub_rn(segment.peak, peak));
    float even = __fmul_rn(segment.mass, old), odd = 0;
#pragma unroll
    for (int pair = 0; pair < kSpan / 8; ++pair) {
      const float low = power_of_two(__fmaf_rn(scores[cell(row, 2 * pair)], scale, -peak));
      const float high = power_of_two(__fmaf_rn(scores[cell(row, 2 * pair + 1)], scale, -peak));
      even = __fadd_rn(even, low), odd = pair ? __fadd_rn(odd, high) : high;
      weights[2 * pair + row] = pack<T>(low, high);
    }
    segment = {peak, __fadd_rn(even, odd)};
#pragma unroll
    for (int number = 0; number < kCells / 2; ++number) {
      sums[cell(row, number)] = __fmul_rn(sums[cell(row, number)], old);
    }
  }

  __device__ void end_segment(int row, float (&sums)[kCells]) {
    segment.mass = __fadd_rn(segment.mass, __shfl_xor_sync(kAllLanes, segment.mass, 1));
    segment.mass = __fadd_rn(segment.mass, __shfl_xor_sync(kAllLanes, segment.mass, 2));
    const Fold fold(folded, segment);
#pragma unroll
    for (int number = 0; number < kCells / 2; ++number) {
      totals[number] = fold(totals[number], sums[cell(row, number)]);
      sums[cell(row, number)] = 0;
    }
    segment = {};
  }
};

}  // namespace draftline::attention
