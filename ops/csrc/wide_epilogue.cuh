// Finishes a warp's 16 rows of a wide tile. The tensor cores leave a thread two columns in every eight, and a
// store of that pattern touches eight lines. So the sums pass through shared memory, 64 columns at a time,
// and come out a row at a time with a pair for each lane.
#pragma once

#include "epilogues.cuh"
#include "hopper.cuh"

namespace draftline {

constexpr int kWarpRows = 16;
constexpr int kPatchColumns = 2 * kWarpSize;

// The pairs of a row are swizzled, so that neither way of walking them has bank conflicts.
struct Patch {
  union Pair {
    float2 sums;
    int64_t squares;
  };

  __device__ Pair& at(int row, int pair) { return pairs[row][pair ^ row % 4 * 4]; }

  Pair pairs[kWarpRows][kWarpSize];
};

template <typename T, int kColumns, typename Output>
class WideEpilogue {
 public:
  // To be made before the product, which hides the latency of these loads.
  __device__ WideEpilogue(const Product& product, const Output& output, int first_row, int first_column)
      : product_(product), output_(output), first_row_(first_row), first_column_(first_column) {
    place_ = place_of(output, inside(lane() % kWarpRows));
    for (int half = 0; half < 2; ++half) {
      squares_[half] = product.squares ? product.squares[inside(own_row(half))] : 0;
    }
    if constexpr (kHasSquares) {
      for (int ahead = lane() / kWarpRows * 32; output.old_residual && ahead < kColumns; ahead += 64) {
        const int column = min(first_column + ahead, product.columns - 2);
        hopper::prefetch_line(output.old_residual +
                              Cell{inside(lane() % kWarpRows), column, product.columns}.offset());
      }
    }
  }

  __device__ void finish(const float (&totals)[kColumns / 2], Patch& patch) const {
    if (first_row_ >= product_.rows) return;
    const float scales[] = {row_scale(product_, squares_[0]), row_scale(product_, squares_[1])};
    int64_t sums[2] = {};
#pragma unroll 1
    for (int start = 0; start < kColumns && first_column_ + start < product_.columns;
         start += kPatchColumns) {
#pragma unroll
      for (int known = 0; known < kColumns; known += kPatchColumns) {  // Registers need constant indices.
        if (known != start) continue;
        for_own_pairs(patch, [&](Patch::Pair& pair, int group, int half) {
          const int at = known / 2 + 4 * group + 2 * half;
          pair.sums = {__fmul_rn(totals[at], scales[half]), __fmul_rn(totals[at + 1], scales[half])};
        });
      }
      __syncwarp();
      const int column = first_column_ + start;
      if (first_row_ + kWarpRows <= product_.rows && column + kPatchColumns <= product_.columns) {
        store_rows<true>(patch, column + 2 * lane());
      } else {
        store_rows<false>(patch, column + 2 * lane());
      }
      __syncwarp();
      if (kHasSquares)
        for_own_pairs(patch, [&](Patch::Pair& pair, int, int half) { sums[half] += pair.squares; });
    }
    if constexpr (kHasSquares) {
      for (int half = 0; half < 2; ++half) {
        for (int distance = 1; distance < 4; distance *= 2) {
          sums[half] += __shfl_xor_sync(kAllLanes, sums[half], distance);
        }
        const int row = first_row_ + own_row(half);
        if (row < product_.rows && lane() % 4 == 0) finish_row(output_, row, first_column_, sums[half]);
      }
    }
  }

 private:
  static constexpr bool kHasSquares = std::is_same_v<Output, ResidualOutput>;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int own_row(int half) { return lane() / 4 + 8 * half; }
  __device__ int inside(int row) const { return min(first_row_ + row, product_.rows - 1); }

  template <typename Visit>
  __device__ static void for_own_pairs(Patch& patch, Visit visit) {
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      visit(patch.at(own_row(pair % 2), pair / 2 * 4 + lane() % 4), pair / 2, pair % 2);
    }
  }

  // Away from the edges there is no branch, so the rows interleave.
  template <bool kIsInside>
  __device__ void store_rows(Patch& patch, int column) const {
    const auto cell_at = [&](int row) {
      if (kIsInside) return Cell{first_row_ + row, column, product_.columns};
      return Cell{inside(row), min(column, product_.columns - 2), product_.columns};
    };
    const float2 bias = bias_at(product_, cell_at(0));
    // All loads come first: the compiler may not move one past a store.
    decltype(load(output_, Cell{}, place_)) inputs[kWarpRows];
    float2 sums[kWarpRows];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      inputs[row] = load(output_, cell_at(row), from_lane(place_, row));
      sums[row] = patch.at(row, lane()).sums;
    }
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const bool is_live = kIsInside || (first_row_ + row < product_.rows && column < product_.columns);
      const int64_t squares = store<T>(output_, cell_at(row), inputs[row], __fadd_rn(sums[row].x, bias.x),
                                       __fadd_rn(sums[row].y, bias.y), is_live);
      if (kHasSquares) patch.at(row, lane()).squares = squares;
    }
  }

  __device__ static Nothing from_lane(Nothing, int) { return {}; }
  __device__ static CachePlace from_lane(CachePlace place, int lane) {
    return {__shfl_sync(kAllLanes, place.rope_row, lane), __shfl_sync(kAllLanes, place.entry, lane)};
  }

  const Product& product_;
  const Output& output_;
  const int first_row_, first_column_;
  decltype(place_of(std::declval<Output>(), 0)) place_;
  int64_t squares_[2];
};

}  // namespace draftline
