// A head's state in registers, and the step that takes in one row.
//
// Eight lanes share a value feature's 128 keys, and that alone fixes the order of the sums. A warp has four
// features side by side, `kDepth` times over. In the cache a head's cells lie as the lanes hold them.
#pragma once

#include "recurrence_rows.cuh"

namespace draftline::recurrence {

constexpr int kAbreast = 4;
constexpr int kKeyLanes = kWarpSize / kAbreast;
constexpr int kPieces = kWarpSize / kKeyLanes;

// What a run asks of the state, in positions.
struct Run {
  __device__ Run(const Problem& problem, int run) : first(problem.starts[run]) {
    count = problem.starts[run + 1] - first;
    if (count <= 0) return;
    slot = problem.slots[first];
    position = problem.positions[first];
    if (is_padding() || !problem.states) return;
    held = problem.held[slot];
    settled = min(end(), problem.lengths[slot] - 1);
    mark = problem.marks[slot];
    snapshot = problem.snapshots[slot];
  }

  __device__ bool is_padding() const { return position < 0; }
  __device__ int end() const { return position + count; }
  __device__ int next_save(int at) const {
    return at < mark && mark <= settled ? mark : at < settled ? settled : end();
  }

  int first, count, slot = 0, position = -1, held = 0, settled = 0, mark = 0, snapshot = 0;
};

// A lane's share of a query or a key.
struct Share {
  template <typename T>
  __device__ explicit Share(const T* features) {
    for (int piece = 0; piece < kPieces; ++piece) {
      const int own = piece * kKeyLanes + own_lane() / kAbreast;
      if constexpr (std::is_same_v<T, float>) {
        pieces[piece] = reinterpret_cast<const Floats*>(features)[own];
      } else {
        pieces[piece] = widened<T>(reinterpret_cast<const Packed*>(features)[own]);
      }
    }
  }

  Floats pieces[kPieces];
};

template <int kDepth>
class State {
 public:
  static constexpr int kFeatures = kAbreast * kDepth;
  struct ByFeature {
    float at[kDepth];
  };

  __device__ State(const Problem& problem, const Run& run, int head, int first_feature)
      : offset_((head * kHeadSize + first_feature) * kWarpSize + own_lane()) {
    for (int at = 0; at < kDepth * kPieces; ++at) cells_[at] = {};
    if (run.held == 0) return;
    for (int at = 0; at < kDepth * kPieces; ++at) cells_[at] = stored(problem, run.slot)[at * kWarpSize];
  }

  // Call it after each row, or at least at each `Run::next_save`.
  __device__ void save_if_due(const Problem& problem, const Run& run, int taken_in) const {
    if (taken_in == run.mark && taken_in <= run.settled) save(stored(problem, run.snapshot));
    if (taken_in == run.settled) save(stored(problem, run.slot));
  }

  __device__ ByFeature recall(const Share& key) const {
    ByFeature sums = products(key);
    for (int distance = kAbreast; distance < kWarpSize; distance *= 2) {
      for (float& sum : sums.at) sum = __fadd_rn(sum, __shfl_xor_sync(kAllLanes, sum, distance));
    }
    return sums;
  }

  // `features` begin with the warp's first.
  template <typename T>
  __device__ static ByFeature own_values(const T* features) {
    ByFeature values;
    for (int depth = 0; depth < kDepth; ++depth) {
      values.at[depth] = float(features[depth * kAbreast + own_lane() % kAbreast]);
    }
    return values;
  }

  __device__ void take_in(const Share& key, const ByFeature& recalled, const ByFeature& values, Rates rates) {
    for (int depth = 0; depth < kDepth; ++depth) {
      const float change = __fmul_rn(rates.written, fmaf(-rates.kept, recalled.at[depth], values.at[depth]));
      for (int piece = 0; piece < kPieces; ++piece) {
        for (int at = 0; at < kPerLane; ++at) {
          float& own = cells_[depth * kPieces + piece].at[at];
          own = fmaf(key.pieces[piece].at[at], change, __fmul_rn(own, rates.kept));
        }
      }
    }
  }

  // Lane n gets the warp's feature n % kFeatures. Two lanes that add up two features each take one.
  __device__ float answer(const Share& query) const {
    ByFeature sums = products(query);
#pragma unroll
    for (int level = 0; kAbreast << level < kWarpSize; ++level) {
      const int distance = kAbreast << level, left = kDepth >> level;
      const bool is_upper = own_lane() & distance;
#pragma unroll
      for (int at = 0; at < (left > 1 ? left / 2 : 1); ++at) {
        const float even = sums.at[2 * at], odd = sums.at[2 * at + (left > 1)];
        const float theirs = __shfl_xor_sync(kAllLanes, is_upper ? even : odd, distance);
        sums.at[at] = __fadd_rn(is_upper ? odd : even, theirs);
      }
    }
    constexpr float kInverseRootOfHeadSize = 0.08838834764831845f;
    return __fmul_rn(sums.at[0], kInverseRootOfHeadSize);
  }

 private:
  __device__ Floats* stored(const Problem& problem, int64_t row) const {
    return reinterpret_cast<Floats*>(problem.states) + row * (problem.heads * kHeadSize * kWarpSize) +
           offset_;
  }

  __device__ void save(Floats* place) const {
    for (int at = 0; at < kDepth * kPieces; ++at) place[at * kWarpSize] = cells_[at];
  }

  // Two chains for each feature, so that a lone warp need not wait for its own results.
  __device__ ByFeature products(const Share& share) const {
    ByFeature sums;
    for (int depth = 0; depth < kDepth; ++depth) {
      float chains[2] = {};
      for (int piece = 0; piece < kPieces; ++piece) {
        for (int at = 0; at < kPerLane; ++at) {
          const float own = cells_[depth * kPieces + piece].at[at];
          chains[at % 2] = fmaf(own, share.pieces[piece].at[at], chains[at % 2]);
        }
      }
      sums.at[depth] = __fadd_rn(chains[0], chains[1]);
    }
    return sums;
  }

  int offset_;
  Floats cells_[kDepth * kPieces];
};

}  // namespace draftline::recurrence
