// Finishes a warp's 16 rows of a wide tile, while the tensor cores wait. They leave a thread two columns in
// every eight of two rows, so neighbouring lanes trade sums until each can store whole sectors with the rest.
// Long loops stay rolled: code that runs once comes from memory more slowly than it executes.
#pragma once

#include "epilogues.cuh"
#include "hopper.cuh"
#include "warpgroup.cuh"

namespace draftline {

constexpr int kWarpRows = 16;

// A warp's part of a tile. The ends are those of the tile or of the matrix, whichever come first.
struct Strip {
  int row, end_row, column, end_column;
};

template <typename T, int kMaxColumns, bool kAdds, typename Output>
class WideEpilogue {
 public:
  // To be made before the product, which hides the latency of these loads.
  __device__ WideEpilogue(const Product& product, const Output& output, Strip strip)
      : product_(product), output_(output), strip_(strip) {
    for (int half = 0; half < 2; ++half) {
      const int row = cell_at(half, 0).row;
      places_[half] = place_of(output, row);
      squares_[half] = !kIsResidual<Output> && product.squares ? product.squares[row] : 0;
    }
  }

  // To be called shortly before the product ends: over all of it, L2 would lose the lines again.
  __device__ void load_ahead() {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) load_unit(unit, strip_.column);
    if constexpr (kIsResidual<Output>) {
      if (!output_.old_residual) return;
      for (int column = strip_.column + kPassColumns + lane() % 4 * 32; column < strip_.end_column;
           column += 128) {
        for (int half = 0; half < 2; ++half) {
          hopper::prefetch_line(output_.old_residual + cell_at(half, column).offset());
        }
      }
    }
  }

  __device__ void finish(warpgroup::Totals& totals) {
    const float scales[] = {row_scale(product_, squares_[0]), row_scale(product_, squares_[1])};
    int64_t squares[2] = {};
#pragma unroll(kIsGated ? kMaxColumns / kPassColumns : 1)
    for (int start = 0; start < kMaxColumns; start += kPassColumns) {
      const int column = strip_.column + start;
      if (column >= strip_.end_column) break;
      Sums sums;
      take(totals, scales, column, sums);
      if constexpr (kAdds) add_addend(column, sums);
      if constexpr (kIsGated) {
        store_gated(sums, column);
      } else {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) store_unit(sums, unit, column, squares);
      }
#pragma unroll  // Registers need constant indices, so the next pass's sums move to the front.
      for (int at = kPassColumns; at < kMaxColumns; at += 2) totals[(at - kPassColumns) / 2] = totals[at / 2];
    }
    if constexpr (kIsResidual<Output>) {
      for (int half = 0; half < 2; ++half) {
        for (int distance = 1; distance < 4; distance *= 2) {
          squares[half] += __shfl_xor_sync(kAllLanes, squares[half], distance);
        }
        if (is_live(half, 0) && lane() % 4 == 0)
          finish_row(output_, own_row(half), strip_.column, squares[half]);
      }
    }
  }

 private:
  static constexpr bool kIsGated = kIsGatedOutput<Output>;
  static constexpr int kUnitColumns = 16;  // Four for each of a row's lanes.
  static constexpr int kUnits =
      kIsGated || kMaxColumns == warpgroup::kMaxColumns ? 4 : 2;  // As registers allow.
  static constexpr int kPassColumns = kUnits * kUnitColumns;

  using Sums = Floats<2>[kPassColumns / 8][2];  // By group of eight columns, and row.
  using Place = decltype(place_of(std::declval<Output>(), 0));
  using Inputs = decltype(load<4>(std::declval<Output>(), Cell{}, Place{}));

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ int own_row(int half) const { return strip_.row + lane() / 4 + 8 * half; }
  __device__ bool is_live(int half, int column) const {
    return own_row(half) < strip_.end_row && column < strip_.end_column;
  }

  // The nearest that is inside the matrix.
  __device__ Cell cell_at(int half, int column) const {
    return {min(own_row(half), strip_.end_row - 1), min(column, product_.columns - 4), product_.columns};
  }

  // An even lane gets its own and its neighbour's pair of the unit's first group, an odd one of the second.
  __device__ static int own_column(int unit, int first) {
    return first + unit * kUnitColumns + lane() % 2 * 8 + lane() % 4 / 2 * 4;
  }

  __device__ void load_unit(int unit, int first) {
    for (int half = 0; half < 2; ++half) {
      inputs_[unit][half] = load<4>(output_, cell_at(half, own_column(unit, first)), places_[half]);
    }
    if constexpr (kIsResidual<Output>) inputs_[unit][1].gain = inputs_[unit][0].gain;  // Saves the registers.
  }

  __device__ void take(const warpgroup::Totals& totals, const float (&scales)[2], int first,
                       Sums& sums) const {
#pragma unroll
    for (int at = 0; at < kPassColumns / 2; ++at) {
      const int half = at / 2 % 2;
      sums[at / 4][half][at % 2] = kIsResidual<Output> ? totals[at] : __fmul_rn(totals[at], scales[half]);
    }
    if (!product_.bias) return;
#pragma unroll
    for (int group = 0; group < kPassColumns / 8; ++group) {
      Floats<2> bias = bias_at(product_, min(first + 8 * group + lane() % 4 * 2, product_.columns - 2));
      for (Floats<2>& pair : sums[group]) pair = added(pair, bias);
    }
  }

  __device__ void add_addend(int first, Sums& sums) const {
#pragma unroll
    for (int at = 0; at < kPassColumns / 4; ++at) {
      const int column = min(first + at / 2 * 8 + lane() % 4 * 2, product_.columns - 2);
      const Cell cell{cell_at(at % 2, 0).row, column, product_.columns};
      sums[at / 2][at % 2] = added(sums[at / 2][at % 2], addend_at(product_, cell));
    }
  }

  // Once a unit's inputs are used, those of the next pass load in their place.
  __device__ void store_unit(Sums& sums, int unit, int first, int64_t (&squares)[2]) {
    const int column = own_column(unit, first);
    const bool is_odd = lane() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<4> four;
      for (int at = 0; at < 2; ++at) {
        const float low = sums[2 * unit][half][at], high = sums[2 * unit + 1][half][at];
        const float traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        four[at] = is_odd ? traded : low, four[2 + at] = is_odd ? high : traded;
      }
      const auto target = target_of<T>(output_, Cell{own_row(half), column, product_.columns}, places_[half]);
      squares[half] += store<T>(target, inputs_[unit][half], four, is_live(half, column));
    }
    if (first + kPassColumns < strip_.end_column) load_unit(unit, first + kPassColumns);
  }

  // A thread holds both factors of every fourth feature, and after the trade eight neighbouring features.
  __device__ void store_gated(Sums& sums, int first) const {
    const int column = first + lane() % 4 * kUnitColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto feature = [&](int group) {
        constexpr bool kIsGelu = std::is_same_v<Output, GatedOutput<true>>;
        return activated<T, kIsGelu>(sums[group][half][0], sums[group][half][1]);
      };
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto pair = rounded_pair<T>(feature(2 * word), feature(2 * word + 1));
        words[word] = reinterpret_cast<const uint32_t&>(pair);
      }
      transpose_among_four(words);
      const uint4 features{__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                           __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
      const auto target = target_of<T>(output_, Cell{own_row(half), column, product_.columns}, Nothing{});
      if (is_live(half, column)) *reinterpret_cast<uint4*>(target.out) = features;
    }
  }

  // Word i of lane j becomes word j of lane i, in each four lanes.
  __device__ static void transpose_among_four(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = lane() & bit;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & bit) continue;
        const uint32_t traded = __shfl_xor_sync(kAllLanes, is_upper ? words[low] : words[low + bit], bit);
        words[low] = is_upper ? traded : words[low];
        words[low + bit] = is_upper ? words[low + bit] : traded;
      }
    }
  }

  const Product& product_;
  const Output& output_;
  const Strip strip_;
  Place places_[2];
  int64_t squares_[2];
  Inputs inputs_[kUnits][2];
};

}  // namespace draftline
