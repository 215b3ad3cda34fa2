// What comes before and after the recurrence, for one row. A warp has one part of it: a head's queries, keys
// or values. Every rounding is spelled out, so that no kernel's compilation can change a bit.
#pragma once

#include "hopper.cuh"
#include "recurrence.h"

namespace draftline::recurrence {

constexpr int kPerLane = kHeadSize / kWarpSize;

using Packed = uint2;  // A lane's features of a part, in 16 bits.

struct alignas(16) Floats {
  float at[kPerLane];
};

struct alignas(8) Rates {
  float written, kept;
};

// A lane's inputs to the convolution, the newest first.
using Window = Packed[kTaps];

enum Kind { kQuery, kKey, kValue, kKinds };

__device__ inline int own_lane() { return threadIdx.x % kWarpSize; }

// For numbers that are not negative.
__device__ inline int operator/(int number, Divisor divisor) {
  const int nearly = __umulhi(number, divisor.inverse);
  return nearly + (number - nearly * divisor.by >= divisor.by);
}

__device__ inline int operator%(int number, Divisor divisor) {
  return number - number / divisor * divisor.by;
}

__device__ inline int part_of(const Problem& problem, int head, int kind) {
  return kind * problem.key_heads + (kind == kValue ? head : head / problem.sharers);
}

// Of the heads that share a query and a key, the first stores them.
__device__ inline bool stores(const Problem& problem, int head, int kind) {
  return kind == kValue || head % problem.sharers == 0;
}

__device__ inline Packed* cell(const void* rows, int row, int width, int part) {
  auto* first = static_cast<Packed*>(const_cast<void*>(rows));
  return first + int64_t{row} * (width / kPerLane) + (part * kWarpSize + own_lane());
}

__device__ inline Floats own_floats(const float* part) {
  return reinterpret_cast<const Floats*>(part)[own_lane()];
}

__device__ inline void load_taps(const Problem& problem, int part, Floats (&taps)[kTaps]) {
  for (int tap = 0; tap < kTaps; ++tap) {
    taps[tap] = own_floats(problem.taps + tap * problem.channels + part * kHeadSize);
  }
}

__device__ inline int ring_row(const Problem& problem, int slot, int position) {
  return slot * problem.ring.by + position % problem.ring;
}

// An input from an earlier pass. Zeros stand before the text.
__device__ inline Packed past_input(const Problem& problem, int slot, int position, int part) {
  if (position < 0 || !problem.states) return {};
  return *cell(problem.past_inputs, ring_row(problem, slot, position), problem.channels, part);
}

__device__ inline void remember(const Problem& problem, int past, int part, Packed input, Packed mixed) {
  *cell(problem.past_inputs, past, problem.channels, part) = input;
  *cell(problem.past_mixed, past, problem.channels, part) = mixed;
}

__device__ inline void save_window(const Problem& problem, int snapshot, int position, int part,
                                   const Window& window) {
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    if (back > position) break;
    const int row = ring_row(problem, snapshot, position - back);
    *cell(problem.past_inputs, row, problem.channels, part) = window[back];
  }
}

__device__ inline Rates load_rates(const Problem& problem, const float* rates, int64_t row, int head) {
  const float* own = rates + row * 2 * problem.heads + head;
  return {own[0], own[problem.heads]};
}

__device__ inline void store_rates(const Problem& problem, float* rates, int64_t row, int head, Rates both) {
  float* own = rates + row * 2 * problem.heads + head;
  own[0] = both.written;
  own[problem.heads] = both.kept;
}

template <typename T>
__device__ Floats widened(Packed packed) {
  if constexpr (std::is_same_v<T, __half>) {
    const float2 low = __half22float2(reinterpret_cast<const __half2&>(packed.x));
    const float2 high = __half22float2(reinterpret_cast<const __half2&>(packed.y));
    return {low.x, low.y, high.x, high.y};
  } else {
    return {__uint_as_float(packed.x << 16), __uint_as_float(packed.x & 0xffff0000u),
            __uint_as_float(packed.y << 16), __uint_as_float(packed.y & 0xffff0000u)};
  }
}

template <typename T>
__device__ Packed narrowed(const Floats& floats) {
  const auto pair = [](float low, float high) {
    if constexpr (std::is_same_v<T, __half>) {
      const __half2_raw both = __floats2half2_rn(low, high);
      return both.x | uint32_t{both.y} << 16;
    } else {
      const __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
      return reinterpret_cast<const uint32_t&>(both);
    }
  };
  return {pair(floats.at[0], floats.at[1]), pair(floats.at[2], floats.at[3])};
}

__device__ inline float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(__fmul_rn(x, 1.44269504f)));
  return x;
}

__device__ inline float sigmoid(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(__fadd_rn(1.0f, exponential(-x))));
  return x;
}

__device__ inline float silu(float x) { return __fmul_rn(x, sigmoid(x)); }

// 1 / sqrt(weight * the sum of the part's squares + eps)
__device__ inline float inverse_length(const Floats& floats, float weight, float eps) {
  float squares = 0;
  for (float x : floats.at) squares = fmaf(x, x, squares);
  return rsqrtf(fmaf(warp_reduce(squares, [](float a, float b) { return __fadd_rn(a, b); }), weight, eps));
}

// `taps` begin with the oldest input's.
template <typename T>
__device__ Packed convolved(const Window& window, const Floats (&taps)[kTaps], bool is_normed) {
  Floats totals{};
  for (int back = 0; back < kTaps; ++back) {
    const Floats inputs = widened<T>(window[back]);
    for (int at = 0; at < kPerLane; ++at) {
      totals.at[at] = fmaf(inputs.at[at], taps[kTaps - 1 - back].at[at], totals.at[at]);
    }
  }
  for (float& total : totals.at) total = silu(total);
  if (is_normed) {
    const float scale = inverse_length(totals, 1.0f, 1e-6f);
    for (float& total : totals.at) total = __fmul_rn(total, scale);
  }
  return narrowed<T>(totals);
}

template <typename T>
__device__ Rates raw_rates(const Problem& problem, int64_t row, int head) {
  const T* own = static_cast<const T*>(problem.raw_rates) + row * problem.raw_rates_width + head;
  return {float(own[0]), float(own[problem.heads])};
}

__device__ inline Rates rates_of(Rates raw, float decay, float decay_bias) {
  const float pace = __fadd_rn(raw.kept, decay_bias);
  const float softened = log1pf(exponential(fminf(pace, 20.0f)));
  return {sigmoid(raw.written), exponential(__fmul_rn(-decay, pace > 20.0f ? pace : softened))};
}

__device__ inline Packed load_gates(const Problem& problem, int row, int head) {
  return *cell(problem.projected, row, problem.width, problem.channels / kHeadSize + head);
}

__device__ inline void store_output(const Problem& problem, int row, int head, Packed output) {
  *cell(problem.out, row, problem.heads * kHeadSize, head) = output;
}

template <typename T>
__device__ Packed normed_and_gated(Floats answers, Packed gates, const Floats& gains, float eps) {
  const Floats wide_gates = widened<T>(gates);
  const float scale = inverse_length(answers, 1.0f / kHeadSize, eps);
  for (int at = 0; at < kPerLane; ++at) {
    const float factor = __fmul_rn(gains.at[at], silu(wide_gates.at[at]));
    answers.at[at] = __fmul_rn(__fmul_rn(answers.at[at], scale), factor);
  }
  return narrowed<T>(answers);
}

}  // namespace draftline::recurrence
