// One kernel for prompts, decoding, drafts and trees, so that they cannot differ in a bit. A block stays on
// its processor and takes item after item. One warpgroup gathers spans of keys and values from their pages
// into a ring of shared memory; the others multiply. With many queries two of them take turns on the tensor
// cores, each doing its softmax during the other's turn. With few there is one, and the race is to read the
// cache.
#include "attention.h"
#include "attention_fp8.cuh"
#include "attention_loads.cuh"
#include "attention_results.cuh"
#include "tensor_map.h"

namespace draftline::attention {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kFirstTurnBarrier = kResultsBarrier + 1;

template <typename B>
__device__ void start_scores(const B& block, int consumer, float (&scores)[kSpan / 2]) {
  const uint64_t queries = warpgroup::describe(block.queries.data() + consumer * warpgroup::kRows * kLine);
  const uint64_t keys = warpgroup::describe(block.spans.data());
  warpgroup::begin_batch();
#pragma unroll
  for (int step = 0; step < B::kFeatures / 16; ++step) {
    score<typename B::T>(scores, queries + (step / 4 * B::kQueryPanelBytes + step % 4 * 32) / 16,
                         keys + (step / 4 * kPanelBytes + step % 4 * 32) / 16, step == 0);
  }
  warpgroup::end_batch();
}

template <typename B>
__device__ void add_values(B& block, uint32_t (&weights)[kSpan / 4], float (&sums)[B::kFeatures / 2]) {
  constexpr int kStepBytes = 16 * kLine;
  const uint64_t values = describe_panels(block.spans.data(), kPanelBytes);
  warpgroup::pin(sums);
#pragma unroll
  for (uint32_t& weight : weights) asm volatile("" : "+r"(weight)::"memory");
  block.spans.await_filled();
  if constexpr (B::kIsFp8) fence_tensor_cores();
  warpgroup::begin_batch();
#pragma unroll
  for (int step = 0; step < kSpan / 16; ++step) {
    weigh<typename B::T>(sums, weights + 4 * step, values + step * kStepBytes / 16);
  }
  warpgroup::end_batch();
  warpgroup::wait_for_batches<0>();
  warpgroup::pin(sums);
  block.spans.release();
}

// What threads copied, unlike the copy engine's work, needs a fence. One serves queries, keys and values.
template <typename B>
__device__ void await_span(const B& block, bool is_first, bool is_gathered) {
  block.spans.await_filled();
  if (!is_first && !is_gathered) return;
  auto values = block.spans;
  values.advance();
  if (is_gathered) values.await_filled();
  if (is_first) block.queries.await_filled();
  fence_tensor_cores();
}

// Threads wrote all of it. Values are widened after keys, so they get a fence of their own.
template <typename B>
__device__ void await_widened_keys(const Problem& problem, const B& block, bool is_first) {
  if (is_first) block.queries.await_filled();
  if (is_first && problem.type == FloatType::kBFloat16) {
    convert_queries(block);
    // Two warpgroups meet anyway, when they take their turn.
    if constexpr (B::kHasFew) sync_threads(kResultsBarrier, B::kConsumerThreads);
  }
  block.spans.await_filled();
  fence_tensor_cores();
}

// `query` is this thread's first in the tile.
template <typename B>
__device__ void attend_item(const Problem& problem, B& block, int consumer, int query,
                            Row<B::kFeatures / 2> (&rows)[B::kLiveRows]) {
  const Item& item = block.item();
  const int last_key = item.last_key;
  // `start_early` gathers the root's span too.
  const int gathered_from = B::kHasFew ? min(item.root, pages_end(item)) : pages_end(item);
  int limits[B::kLiveRows], firsts[B::kLiveRows];
#pragma unroll
  for (int row = 0; row < B::kLiveRows; ++row) {
    const int within = min(row_of(problem, query + 32 * row), item.rows - 1);
    limits[row] = min(problem.last_keys[item.row + within], last_key) - threadIdx.x % 4 * 2;
    if constexpr (B::kSlides) firsts[row] = problem.first_keys[item.row + within] - threadIdx.x % 4 * 2;
  }
  float sums[B::kFeatures / 2] = {};
  int segment = item.segment, start = first_key(problem, segment);
  bool is_first = true;
  if constexpr (B::kHasFew) hopper::wait_for_previous_kernel();
  do {
    const int end = min(first_key(problem, ++segment), last_key + 1);
    do {
      float scores[kSpan / 2];
      uint32_t weights[kSpan / 4] = {};
      if constexpr (B::kIsFp8) {
        await_widened_keys(problem, block, is_first);
      } else {
        await_span(block, is_first, start + kSpan > gathered_from || is_cut<B>(item, start));
      }
      is_first = false;
      if constexpr (!B::kHasFew) sync_threads(kFirstTurnBarrier + consumer, B::kConsumerThreads);
      start_scores(block, consumer, scores);
      if constexpr (!B::kHasFew) pass_threads(kFirstTurnBarrier + 1 - consumer, B::kConsumerThreads);
      const bool hides = __any_sync(kAllLanes, min(limits[0], limits[B::kLiveRows - 1]) - start < kSpan - 7);
      warpgroup::wait_for_batches<0>();
      warpgroup::pin(scores);
      block.spans.release();
      if (start + kSpan > last_key) block.queries.release();
      if (hides) {
#pragma unroll
        for (int row = 0; row < B::kLiveRows; ++row) rows[row].hide(scores, row, limits[row] - start);
      }
      if constexpr (B::kSlides) {
        if (__any_sync(kAllLanes, max(firsts[0], firsts[B::kLiveRows - 1]) > start)) {
#pragma unroll
          for (int row = 0; row < B::kLiveRows; ++row) rows[row].hide_before(scores, row, firsts[row] - start);
        }
      }
#pragma unroll
      for (int row = 0; row < B::kLiveRows; ++row) {
        rows[row].template absorb<typename B::T>(scores, row, problem.scale, weights, sums);
      }
      add_values(block, weights, sums);
    } while ((start += kSpan) < end);
#pragma unroll
    for (int row = 0; row < B::kLiveRows; ++row) rows[row].end_segment(row, sums);
  } while (start <= last_key);
}

template <typename B>
__device__ void consume(const Problem& problem, B block) {
  const int thread = threadIdx.x - kGroupThreads;
  const int consumer = B::kHasFew ? 0 : __shfl_sync(kAllLanes, thread / kGroupThreads, 0);
  const int query = 64 * consumer + thread % kGroupThreads / 4;
  const bool is_clustered = B::kHasFew && problem.cluster && problem.counters->is_clustered;
  if (consumer == 1) pass_threads(kFirstTurnBarrier, B::kConsumerThreads);
  for (; block.items.await_filled(), block.item().rows; block.items.release()) {
    Row<B::kFeatures / 2> rows[B::kLiveRows];
    attend_item(problem, block, consumer, query, rows);
    const Item& item = block.item();
    if (item.tile_items == 1) {
#pragma unroll
      for (int row = 0; row < B::kLiveRows; ++row) {
        store_result<B>(problem, rows[row], head_at(problem, item.row, item.kv_head, query + 32 * row),
                        query + 32 * row < item.rows * problem.group);
      }
    } else if (is_clustered) {
      fold_in_cluster(problem, block, thread, query, rows[0]);
    } else {
      fold_in_last_block<B>(problem, item, thread, query, rows);
    }
  }
  if (!B::kHasFew && consumer == 0) sync_threads(kFirstTurnBarrier, B::kConsumerThreads);
}
#endif

// There is always an item, so some block waits for the kernel before, as the one after relies on.
template <typename B>
__global__ void __maxnreg__(B::kRegisters)
    attend(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const B block(shared);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp == 0 && is_elected()) block.items.prepare(kItemWords, B::kThreads / kWarpSize);
  if (warp == 1 && is_elected()) {
    block.queries.prepare(kGroupThreads, B::kConsumerThreads / kWarpSize);
    block.spans.prepare(kGroupThreads, B::kConsumerThreads / kWarpSize);
    hopper::barrier_init(block.inbox_barrier(), 1);
    fence_tensor_cores();
  }
  if (!B::kIsFp8 && warp == 2 && is_elected()) {
    hopper::prefetch_map(maps.keys), hopper::prefetch_map(maps.values);
  }
  __syncwarp();
  const bool has_cluster = B::kHasFew && problem.cluster;
  if (has_cluster) announce_barriers();
  // Later kernels may start once the plan is there, since later layers' attention reads it early.
  if (!B::kHasFew || !problem.starts_early) hopper::wait_for_previous_kernel();
  hopper::let_next_kernel_start();
  const int count = warp == 0 ? publish_first_item(problem, block) : 0;
  __syncthreads();
  if (warp < kGroupThreads / kWarpSize) {
    if constexpr (B::kTradesRegisters) warpgroup::shrink_registers_to<B::kProducerRegisters>();
    if constexpr (B::kIsFp8) {
      produce_from_fp8(problem, block, count);
    } else {
      produce(problem, maps, block, count);
    }
    if (has_cluster) await_cluster();
  } else {
    if constexpr (B::kTradesRegisters) warpgroup::grow_registers_to<B::kConsumerRegisters>();
    if (has_cluster) await_cluster();
    consume(problem, block);
  }
#else
  __trap();
#endif
}

// A box is one panel of a page. Features past the head's size read as zeros.
CUtensorMap map_of_cache(const Problem& problem, const void* entries) {
  const cuuint64_t sizes[] = {cuuint64_t(problem.head_size), cuuint64_t(problem.kv_heads),
                              cuuint64_t(problem.cells)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {64, 1, kPageKeys};
  return swizzled_map(
      entries, sizes, strides, box,
      problem.head_size > 64 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

template <typename B>
hopper::Grid grid_of(int blocks, int cluster) {
  if (cluster) cudaFuncSetAttribute(attend<B>, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  return {blocks, B::kThreads, B::kBytes, cluster};
}

// Calls `body` with a null pointer to the type of block.
template <typename T, bool kSlides, typename Body>
auto with_block(int head_size, int tile_queries, Body body) {
  const bool is_narrow = padded_head_size(head_size) == 64;
  if (tile_queries == kFewQueries) {
    return is_narrow ? body(static_cast<Block<T, 64, kFewQueries, kSlides>*>(nullptr))
                     : body(static_cast<Block<T, 128, kFewQueries, kSlides>*>(nullptr));
  }
  return is_narrow ? body(static_cast<Block<T, 64, kManyQueries, kSlides>*>(nullptr))
                   : body(static_cast<Block<T, 128, kManyQueries, kSlides>*>(nullptr));
}

}  // namespace

int resident_clusters(int head_size, int cluster) {
  return with_block<__half, false>(head_size, kFewQueries, [&](auto* type) {
    using B = std::remove_pointer_t<decltype(type)>;
    const hopper::Grid grid = grid_of<B>(cluster, cluster);
    cudaFuncSetAttribute(attend<B>, cudaFuncAttributeMaxDynamicSharedMemorySize, hopper::kMaxSharedBytes);
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
                                    nullptr,           &attribute,         1};
    int clusters = 0;
    cudaOccupancyMaxActiveClusters(&clusters, attend<B>, &config);
    cudaGetLastError();  // A GPU that has no room for such a cluster calls it an error, and runs none.
    return clusters;
  });
}

void launch(const Problem& problem, int tile_queries, cudaStream_t stream) {
  Maps maps{};
  if (!problem.is_fp8) maps = {map_of_cache(problem, problem.keys), map_of_cache(problem, problem.values)};
  const auto start = [&](auto* type) {
    using B = std::remove_pointer_t<decltype(type)>;
    hopper::launch_early(attend<B>, grid_of<B>(problem.blocks, problem.cluster), stream, maps, problem);
  };
  const auto start_in = [&](auto zero) {
    if (problem.first_keys) return with_block<decltype(zero), true>(problem.head_size, tile_queries, start);
    with_block<decltype(zero), false>(problem.head_size, tile_queries, start);
  };
  if (problem.is_fp8) {
    start_in(Fp8{});
  } else {
    problem.type == FloatType::kFloat16 ? start_in(__half{}) : start_in(__nv_bfloat16{});
  }
  check_launch("attention");
}

}  // namespace draftline::attention
