// Writes attention's results: at once if an item is its tile's only one, else by way of partial results.
#pragma once

#include "attention.h"
#include "attention_softmax.cuh"

namespace draftline::attention {

// Where a tile's query stands among all rows' heads, if the tile starts at `row`.
__device__ inline int head_at(const Problem& problem, int row, int kv_head, int query) {
  return ((row + query / problem.group) * problem.kv_heads + kv_head) * problem.group + query % problem.group;
}

template <typename T>
__device__ uint4* output_at(const Problem& problem, int head, int feature) {
  return reinterpret_cast<uint4*>(static_cast<T*>(problem.out) + int64_t{head} * problem.head_size + feature);
}

template <int kFeatures>
__device__ float* partial_at(const Problem& problem, int head) {
  return problem.partials + int64_t{head} * (kFeatures + kPartialExtra);
}

template <typename T, int kCells>
__device__ void store_result(const Problem& problem, const Row<kCells>& row, int head, bool is_live) {
  const int lane = threadIdx.x % 4;
  const float scale = inverse_mass(row.folded);
#pragma unroll
  for (int first = 0; first < kCells / 2; first += 8) {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float* pair = row.totals + first + 2 * word;
      words[word] = pack<T>(__fmul_rn(pair[0], scale), __fmul_rn(pair[1], scale));
    }
    // Transposed among the row's four lanes, the words are eight neighbouring features.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int distance = 1 + step / 2, low = step < 2 ? 2 * step : step - 2, high = low + distance;
      const uint32_t got = __shfl_xor_sync(kAllLanes, lane & distance ? words[low] : words[high], distance);
      words[low] = lane & distance ? got : words[low], words[high] = lane & distance ? words[high] : got;
    }
    const int feature = 4 * first + 8 * lane;
    if (is_live && feature < problem.head_size) {
      *output_at<T>(problem, head, feature) = {words[0], words[1], words[2], words[3]};
    }
  }
}

template <int kCells>
__device__ void store_partial(const Problem& problem, const Row<kCells>& row, int head) {
  const int lane = threadIdx.x % 4;
  float2* pairs = reinterpret_cast<float2*>(partial_at<2 * kCells>(problem, head)) + lane;
#pragma unroll
  for (int pair = 0; pair < kCells / 4; ++pair) pairs[4 * pair] = {row.totals[2 * pair], row.totals[2 * pair + 1]};
  pairs[kCells] = {row.folded.peak, row.folded.mass};  // By all four lanes, which fills the sector.
}

// A thread takes eight features of a query. The time goes in waiting for L2, so many parts load together.
template <typename T, int kFeatures, int kAtOnce>
__device__ void fold_partials(const Problem& problem, const Item& item, int kv_head, int thread, int threads) {
  constexpr int kLanes = kFeatures / 8;
  const int feature = thread % kLanes * 8, parts = item.parts;
  const int stride = item.tile_rows * problem.kv_heads * problem.group * (kFeatures + kPartialExtra);
  if (feature >= problem.head_size) return;
  for (int query = thread / kLanes; query < item.tile_rows * problem.group; query += threads / kLanes) {
    const float* first = partial_at<kFeatures>(problem, head_at(problem, item.tile_partial, kv_head, query));
    Softmax result;
    float totals[8] = {};
    for (int start = 0; start < parts; start += kAtOnce) {
      float2 softmaxes[kAtOnce];
      float4 sums[kAtOnce][2];
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const float* partial = first + int64_t{min(start + step, parts - 1)} * stride;
        softmaxes[step] = __ldcg(reinterpret_cast<const float2*>(partial + kFeatures));
        sums[step][0] = __ldcg(reinterpret_cast<const float4*>(partial + feature));
        sums[step][1] = __ldcg(reinterpret_cast<const float4*>(partial + feature + 4));
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        // A part past the last counts as one that has seen nothing: a branch would hold the loads back.
        const Fold fold(result, start + step < parts ? Softmax{softmaxes[step].x, softmaxes[step].y} : Softmax{});
        const float* part = &sums[step][0].x;
#pragma unroll
        for (int number = 0; number < 8; ++number) totals[number] = fold(totals[number], part[number]);
      }
    }
    const float scale = inverse_mass(result);
    const auto word = [&](int at) { return pack<T>(__fmul_rn(totals[at], scale), __fmul_rn(totals[at + 1], scale)); };
    *output_at<T>(problem, head_at(problem, item.tile_row, kv_head, query), feature) = {word(0), word(2), word(4),
                                                                                        word(6)};
  }
}

}  // namespace draftline::attention
