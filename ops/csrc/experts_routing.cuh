// Only the device knows which experts were chosen, so each block finds its tiles for itself.
#pragma once

#include "epilogues.cuh"
#include "experts.h"
#include "hopper.cuh"

namespace draftline::experts {

// Some of an expert's columns, for some of its pairs.
struct Tile {
  int expert, column;
  const int32_t* pairs;
  int rows;
};

struct Tiling {
  int columns;
  int across;  // Tiles are numbered along an expert's columns first.
};

// Of shared memory, for `find_groups`.
inline int groups_bytes(const Routing& routing) {
  return sizeof(int32_t) * routing.experts * (1 + (routing.router.logits ? routing.tokens : 0));
}

constexpr int kLaneExperts = kMaxRoutedExperts / kWarpSize;

// Ordered as the numbers are, with NaN among the least, and never 0.
__device__ inline uint32_t rank_key(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value > -3e38f ? value : -3e38f, 0.0f));
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Lane r gets the token's expert of rank r, and later lanes the shared one. A tie goes to the lower number.
__device__ inline int choose(const Router& router, const float* logits, const float (&biases)[kLaneExperts],
                             int top_k) {
  const int lane = threadIdx.x % kWarpSize;
  float values[kLaneExperts];
  uint32_t keys[kLaneExperts];
  for (int at = 0; at < kLaneExperts; ++at) {
    values[at] = __ldcg(logits + min(at * kWarpSize + lane, router.routed - 1));
  }
  for (int at = 0; at < kLaneExperts && router.bias; ++at) {
    values[at] = __fadd_rn(sigmoid(values[at]), biases[at]);
  }
  for (int at = 0; at < kLaneExperts; ++at) {
    keys[at] = at * kWarpSize + lane < router.routed ? rank_key(values[at]) : 0;
  }
  int chosen = router.routed;
#pragma unroll 1
  for (int rank = 0; rank < top_k; ++rank) {
    uint32_t own = 0, own_expert;
    for (const uint32_t key : keys) own = max(own, key);
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    for (int at = kLaneExperts - 1; at >= 0; --at) {
      if (at == kLaneExperts - 1 || keys[at] == own) own_expert = at * kWarpSize + lane;
    }
    const int expert = __reduce_min_sync(kAllLanes, own == best ? own_expert : ~0u);
    for (int at = 0; at < kLaneExperts; ++at) keys[at] = at * kWarpSize + lane == expert ? 0 : keys[at];
    if (lane == rank) chosen = expert;
  }
  return chosen;
}

// For the whole block, which it synchronises. An expert's pairs may come in any order: one tile takes them
// all. The loads pass L1 by, since it may be stale in a kernel that has not waited.
__device__ inline Groups find_groups(const Routing& routing, bool is_gated, int32_t* sizes) {
  const Router& router = routing.router;
  if (!router.logits) {
    if (is_gated) hopper::wait_for_previous_kernel();
    for (int at = threadIdx.x; at < routing.experts; at += blockDim.x) {
      sizes[at] = __ldcg(routing.groups.sizes + at);
    }
    __syncthreads();
    return {sizes, routing.groups.members};
  }
  const int lane = threadIdx.x % kWarpSize, choices = routing.pairs / routing.tokens;
  int32_t* const members = sizes + routing.experts;
  float biases[kLaneExperts];
  for (int at = 0; at < kLaneExperts; ++at) {
    biases[at] = router.bias ? router.bias[min(at * kWarpSize + lane, router.routed - 1)] : 0.0f;
  }
  for (int at = threadIdx.x; at < routing.experts; at += blockDim.x) sizes[at] = 0;
  __syncthreads();
  if (is_gated) hopper::wait_for_previous_kernel();
#pragma unroll 1
  for (int token = hopper::own_warp(); token < routing.tokens; token += blockDim.x / kWarpSize) {
    const float* logits = router.logits + token * router.width;
    const int expert = choose(router, logits, biases, choices - (routing.experts - router.routed));
    if (const int pair = token * choices + lane; lane < choices) {
      members[expert * routing.tokens + atomicAdd(sizes + expert, 1)] = pair;
      if (!is_gated && blockIdx.x == 0)
        router.scores[pair] = expert < router.width ? __ldcg(logits + expert) : 0;
    }
  }
  __syncthreads();
  return {sizes, members};
}

// Calls `visit` with each of the block's tiles. A lane counts the row tiles of a run
// of experts.
template <int kRows, typename Visit>
__device__ __forceinline__ void for_own_tiles(const Routing& routing, Groups groups, const Tiling& tiling,
                                              Visit visit) {
  const int lane = threadIdx.x % kWarpSize, share = (routing.experts + kWarpSize - 1) / kWarpSize;
  const auto tiles_of = [&](int expert) {
    return expert < routing.experts ? int(unsigned(groups.sizes[expert] + kRows - 1) / kRows) : 0;
  };
  int own = 0;
#pragma unroll 4
  for (int at = 0; at < share; ++at) own += tiles_of(lane * share + at);
  int end = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    end += lane >= distance ? before : 0;
  }
  const int tiles = __shfl_sync(kAllLanes, end, kWarpSize - 1) * tiling.across;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int row_tile = tile / tiling.across;
    const int owner = __popc(__ballot_sync(kAllLanes, end <= row_tile));
    int expert = owner * share, left = row_tile - __shfl_sync(kAllLanes, end - own, owner);
    for (int count; left >= (count = tiles_of(expert)); ++expert) left -= count;
    const int first = left * kRows;
    visit(Tile{expert, tile % tiling.across * tiling.columns,
               groups.members + int64_t{expert} * routing.tokens + first,
               min(groups.sizes[expert] - first, kRows)});
  }
}

}  // namespace draftline::experts
