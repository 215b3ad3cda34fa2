// Attention over an FP8 cache. Hopper widens FP8 to float16 in one instruction, so whatever the model's type
// the tensor cores work in float16. The gathering warpgroup widens keys and values, and the others queries.
#pragma once

#include "attention_loads.cuh"

namespace draftline::attention {

// Keys and values on their way from the cache to the ring of spans. A thread widens the very bytes that it
// copied, so they need no barrier.
template <typename B>
class Staging {
 public:
  __device__ explicit Staging(const B& block)
      : own_(block.address(B::kStagingAt) + threadIdx.x * kVectorBytes) {}

  // Starts copying a span's keys and values. Each warp brings two pages.
  __device__ void fetch(const Problem& problem, const Item& item, int start, typename B::Spans& ring) {
    const bool is_whole = start + kSpan <= pages_end(item) && !is_cut<B>(item, start);
    int sources[2] = {};  // The two pages, which arrive during the widening; or else this thread's row.
    if (is_whole) {
      const int32_t* pages = problem.block_table + item.slot * problem.table_width + start / kPageKeys;
      sources[0] = pages[threadIdx.x / kWarpSize * 2], sources[1] = pages[threadIdx.x / kWarpSize * 2 + 1];
    } else {
      sources[0] = source_of<B>(problem, item, start + threadIdx.x);
    }
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      widen_until<B::kStages - 1>(ring);
      const bool is_inside = piece() * kVectorBytes < problem.head_size;
      const char* features = static_cast<const char*>(turn ? problem.values : problem.keys) +
                             (is_inside ? piece() * kVectorBytes : 0);
      const uint32_t stage = stage_of(fetched_++);
      const auto copy = [&](int step, uint32_t row, bool is_real) {
        copy_line_piece<B::kHasFew>(stage + step * kStepBytes,
                                    features + uint64_t{row} * static_cast<uint32_t>(problem.head_size),
                                    is_inside && is_real);
      };
      if (is_whole) {
        asm volatile("" : "+r"(sources[0]), "+r"(sources[1]));
        const int kv_head = item.kv_head;
#pragma unroll
        for (int step = 0; step < kPieces; ++step) {
          const int key = step * kRowsAtOnce, cell = sources[key / kPageKeys] * kPageKeys + first_row();
          copy(step, (cell + key % kPageKeys) * problem.kv_heads + kv_head, true);
        }
      } else {
#pragma unroll
        for (int step = 0; step < kPieces; ++step) {
          const int row = __shfl_sync(kAllLanes, sources[0], step * kRowsAtOnce + first_row());
          copy(step, max(row, 0), row >= 0);
        }
      }
      end_copy_group();
    }
  }

  // Hands on all but the latest `kLeft` fetches.
  template <int kLeft>
  __device__ void widen_until(typename B::Spans& ring) {
    wait_for_copy_groups<kLeft>();
#pragma unroll 1
    for (; fetched_ - widened_ > kLeft; ring.advance()) {
      ring.await_drained();
      widen(stage_of(widened_++), ring.data());
      hopper::barrier_arrive(ring.filled());
    }
  }

 private:
  static constexpr int kPieces = B::kFeatures / kVectorBytes, kRowsAtOnce = kWarpSize / kPieces;
  static constexpr int kStepBytes = kGroupThreads * kVectorBytes;
  static constexpr int kStepsAtOnce = B::kHasFew ? kPieces : 4;  // As the registers allow.

  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static int first_row() { return threadIdx.x % kWarpSize / kPieces; }
  __device__ uint32_t stage_of(unsigned number) const { return own_ + number % B::kStages * B::kStageBytes; }

  // A piece becomes two. Some lanes take its second half first, so that no two meet in a bank.
  __device__ static void widen(uint32_t stage, uint32_t span) {
    const int flip = (threadIdx.x / 8 ^ piece() / 4) % 2;
    const uint32_t from = stage + 8 * flip;
    const uint32_t to = span + piece() / 4 * kPanelBytes +
                        (threadIdx.x / kWarpSize * kWarpSize + first_row()) * kLine +
                        ((piece() % 4 * 2 + flip) ^ first_row()) * kVectorBytes;
#pragma unroll
    for (int first = 0; first < kPieces; first += kStepsAtOnce) {
      uint2 codes[2 * kStepsAtOnce];
#pragma unroll
      for (int at = 0; at < 2 * kStepsAtOnce; ++at) {
        codes[at] = load_shared((from ^ at % 2 * 8) + (first + at / 2) * kStepBytes);
      }
#pragma unroll
      for (int at = 0; at < 2 * kStepsAtOnce; ++at) {
        const int row = (first + at / 2) * kRowsAtOnce;
        const uint2 low = widened(codes[at].x), high = widened(codes[at].y);
        store_shared((to ^ (row % 8 ^ at % 2) * kVectorBytes) + row * kLine, {low.x, low.y, high.x, high.y});
      }
    }
  }

  uint32_t own_;
  unsigned fetched_ = 0, widened_ = 0;
};

// The staging runs on from one item into the next. Before any wait for the multipliers, it has handed on what
// they need to get there.
template <typename B>
__device__ void produce_from_fp8(const Problem& problem, B block, int count) {
  static_assert(B::kStages <= 4, "the item before last must have left the staging");
  Staging<B> staging(block);
  while (block.items.await_filled(), block.item().rows) {
    const Item& item = block.item();
    const int first = first_key(problem, item.segment);
    for (int start = first; start <= max(item.last_key, first); start += kSpan) {
      // A first span of earlier passes' keys loads while the kernel before still runs.
      if (B::kHasFew && start == first && start + kSpan > item.root) hopper::wait_for_previous_kernel();
      staging.fetch(problem, item, start, block.spans);
      if (start == first) {
        if constexpr (B::kHasFew) hopper::wait_for_previous_kernel();
        if constexpr (B::Queries::kCount == 1) staging.template widen_until<2>(block.spans);
        block.queries.await_drained();
        load_queries<B>(problem, query_source<B>(problem, item), block.queries);
      }
    }
    block.items.release();
    if (threadIdx.x < kWarpSize) publish_next_item(problem, block, count);
  }
  staging.template widen_until<0>(block.spans);
  wait_for_copies();
}

// Each warp turns its own lines of bfloat16 queries into float16, where they lie.
template <typename B>
__device__ void convert_queries(const B& block) {
  const int thread = threadIdx.x - kGroupThreads;
  char* lines = block.memory + (block.queries.data() - block.address(0)) + thread / kWarpSize * 16 * kLine;
#pragma unroll
  for (int panel = 0; panel < B::kPanels; ++panel) {
    uint4* pieces = reinterpret_cast<uint4*>(lines + panel * B::kQueryPanelBytes) + thread % kWarpSize;
#pragma unroll
    for (int step = 0; step < 2 * B::kLiveRows; ++step) {
      uint4& piece = pieces[step * kWarpSize];
      const uint4 old = piece;
      piece = {as_float16(old.x), as_float16(old.y), as_float16(old.z), as_float16(old.w)};
    }
  }
}

}  // namespace draftline::attention
