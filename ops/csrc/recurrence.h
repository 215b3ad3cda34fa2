// Gated DeltaNet on Hopper. draftline/kernels/records describes the arguments.
#pragma once

#include "kernels.h"

namespace draftline::recurrence {

constexpr int kHeadSize = 128;
constexpr int kTaps = 4;
constexpr int kFewRows = 8;

// Division by a number that is fixed for a launch, in a few instructions where `/` takes dozens.
struct Divisor {
  Divisor(int by = 1) : by(by), inverse(UINT32_MAX / by) {}

  int by;
  uint32_t inverse;
};

struct Problem {
  const void *projected, *raw_rates;
  const float *taps, *decay, *decay_bias, *gain;
  const int32_t *starts, *slots, *positions;
  // Without a cache these are null, and every run is a whole sequence.
  const int32_t *held, *lengths, *marks, *snapshots;
  float *states, *past_rates;
  void *past_inputs, *past_mixed;
  // What one kernel of `launch_many_rows` leaves for the next.
  void* mixed;
  float *rates, *answers;
  void* out;
  float eps;
  FloatType type;
  int rows, runs, longest, key_heads, heads, channels, width, raw_rates_width;
  Divisor ring, sharers;  // The latter are the value heads of one key head.
};

// Both give the same bits. The first needs a cache.
void launch_few_rows(const Problem& problem, cudaStream_t stream);
void launch_many_rows(const Problem& problem, cudaStream_t stream);

}  // namespace draftline::recurrence
