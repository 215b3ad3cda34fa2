// Writes attention's results: at once if an item is its tile's only one, else by way of partial results.
#pragma once

#include "attention_block.cuh"
#include "attention_softmax.cuh"

namespace draftline::attention {

constexpr int kResultsBarrier = 1;

template <typename T>
__device__ T* output_at(const Problem& problem, int head, int feature) {
  return static_cast<T*>(problem.out) + int64_t{head} * problem.head_size + feature;
}

// One FP8 kernel serves both types of result, which keeps the build short.
template <typename B>
__device__ uint32_t pack_result(const Problem& problem, const float* totals, float scale) {
  const float low = __fmul_rn(totals[0], scale), high = __fmul_rn(totals[1], scale);
  if (B::kIsFp8 && problem.type == FloatType::kBFloat16) return pack<__nv_bfloat16>(low, high);
  return pack<typename B::T>(low, high);
}

template <typename B, int kCells>
__device__ void store_result(const Problem& problem, const Row<kCells>& row, int head, bool is_live) {
  using T = typename B::T;
  const int lane = threadIdx.x % 4;
  const float scale = inverse_mass(row.folded);
#pragma unroll
  for (int first = 0; first < kCells / 2; first += 8) {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      words[word] = pack_result<B>(problem, row.totals + first + 2 * word, scale);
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
      *reinterpret_cast<uint4*>(output_at<T>(problem, head, feature)) = {words[0], words[1], words[2],
                                                                         words[3]};
    }
  }
}

// Calls `store` with each pair of floats that this thread has of a partial result, and its place there.
template <int kCells, typename Store>
__device__ void store_partial(const Row<kCells>& row, Store store) {
  const int first = threadIdx.x % 4 * 2;
#pragma unroll
  for (int pair = 0; pair < kCells / 4; ++pair) {
    store(first + 8 * pair, float2{row.totals[2 * pair], row.totals[2 * pair + 1]});
  }
  store(first + 2 * kCells,
        float2{row.folded.peak, row.folded.mass});  // By all four lanes, to fill the sector.
}

// Four features of one query. The time goes in waiting for memory, so many parts load together.
template <typename B, int kAtOnce>
__device__ void fold_partials(const Problem& problem, const float* partial, int parts, int head,
                              int feature) {
  Softmax result;
  float totals[4] = {};
  for (int left = parts; left > 0; left -= kAtOnce) {
    float2 softmaxes[kAtOnce];
    float4 sums[kAtOnce];
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step, partial += B::kFeatures + kPartialExtra) {
      softmaxes[step] = {kNothing, 0}, sums[step] = {};
      if (step < left) {
        softmaxes[step] = *reinterpret_cast<const float2*>(partial + B::kFeatures);
        sums[step] = *reinterpret_cast<const float4*>(partial + feature);
      }
    }
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      if (step % 6 == 0 && step >= left) break;
      const Fold fold(result, {softmaxes[step].x, softmaxes[step].y});
      totals[0] = fold(totals[0], sums[step].x), totals[1] = fold(totals[1], sums[step].y);
      totals[2] = fold(totals[2], sums[step].z), totals[3] = fold(totals[3], sums[step].w);
    }
  }
  using T = typename B::T;
  const float scale = inverse_mass(result);
  const auto word = [&](int at) { return pack_result<B>(problem, totals + at, scale); };
  if (feature < problem.head_size)
    *reinterpret_cast<uint2*>(output_at<T>(problem, head, feature)) = {word(0), word(2)};
}

// Partial results go to global memory, and the block that finishes last folds them.
template <typename B>
__device__ void fold_in_last_block(const Problem& problem, const Item& item, int thread, int query,
                                   const Row<B::kFeatures / 2> (&rows)[B::kLiveRows]) {
  constexpr int kWidth = B::kFeatures + kPartialExtra, kLanes = B::kFeatures / 4;
  const auto partials_of = [&](int row, int query) {
    const int first = item.first_partial * problem.kv_heads * problem.group;
    return problem.partials +
           int64_t{first + head_at(problem, row, item.kv_head, query) * item.parts} * kWidth;
  };
#pragma unroll
  for (int row = 0; row < B::kLiveRows; ++row) {
    if (query + 32 * row >= item.rows * problem.group) continue;
    float* partial = partials_of(item.row - item.tile_row, query + 32 * row) + item.part * kWidth;
    store_partial(rows[row], [&](int at, float2 pair) { *reinterpret_cast<float2*>(partial + at) = pair; });
  }
  unsigned* finished = problem.counters->finished + item.tile * problem.kv_heads + item.kv_head;
  sync_threads(kResultsBarrier, B::kConsumerThreads);
  const bool is_last = thread == 0 && count_in(finished, item.tile_items - 1) == item.tile_items - 1;
  if (!sync_and_vote(kResultsBarrier, B::kConsumerThreads, is_last)) return;
  const int queries = item.tile_rows * problem.group;
  for (query = thread / kLanes; query < queries; query += B::kConsumerThreads / kLanes) {
    fold_partials<B, B::kIsSmall ? 18 : 24>(problem, partials_of(0, query), item.parts,
                                            head_at(problem, item.tile_row, item.kv_head, query),
                                            thread % kLanes * 4);
  }
}

// In a cluster they go straight to the shared memory of the block that folds their query, which spares three
// trips to L2. The queries are dealt out among the first blocks, as many as the largest power of two that
// have an item.
template <typename B>
__device__ void fold_in_cluster(const Problem& problem, const B& block, int thread, int query,
                                const Row<B::kFeatures / 2>& row) {
  constexpr int kWidth = B::kFeatures + kPartialExtra, kLanes = B::kFeatures / 4;
  const Item item = block.item();
  const int shift = 31 - __clz(item.tile_items), folders = 1 << shift,
            rank = blockIdx.x & (problem.cluster - 1);
  if (query < item.rows * problem.group) {
    const int in_tile = (item.row - item.tile_row) * problem.group + query, folder = in_tile & (folders - 1);
    const int place = ((in_tile >> shift) * item.parts + item.part) * kWidth * sizeof(float);
    const uint32_t inbox = in_block(block.address(B::kInboxAt) + place, folder);
    const uint32_t barrier = in_block(block.inbox_barrier(), folder);
    store_partial(row, [&](int at, float2 pair) { send(inbox + at * sizeof(float), pair, barrier); });
  }
  const int own_queries = (item.tile_rows * problem.group - rank + folders - 1) >> shift;
  if (rank >= folders || !own_queries) return;
  if (thread == 0) {
    hopper::barrier_arrive_expecting(block.inbox_barrier(),
                                     own_queries * item.parts * kWidth * sizeof(float));
  }
  const float* inbox = reinterpret_cast<const float*>(block.memory + B::kInboxAt);
  for (int own = thread / kLanes; own < own_queries; own += B::kConsumerThreads / kLanes) {
    const int head = head_at(problem, item.tile_row, item.kv_head, (own << shift) + rank);
    hopper::barrier_wait(block.inbox_barrier(), 0);
    fold_partials<B, 6>(problem, inbox + own * item.parts * kWidth, item.parts, head, thread % kLanes * 4);
  }
}

}  // namespace draftline::attention
