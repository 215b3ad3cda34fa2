// The shapes of attention's blocks, and what their warpgroups share.
#pragma once

#include "attention.h"
#include "attention_instructions.cuh"
#include "hopper.cuh"

namespace draftline::attention {

constexpr int kPageKeys = 16;
constexpr int kLine = 128;  // Bytes. An operand is panels of 64 features, in which each row is one line.
constexpr int kPanelBytes = kSpan * kLine;
constexpr int kGroupThreads = warpgroup::kThreads;

struct Maps {
  CUtensorMap keys, values;
};

// With `kByLane` each lane releases a slot itself, an order that racecheck can follow.
template <int kSlots, int kSlotBytes, bool kByLane = false>
struct Ring {
  static constexpr int kCount = kSlots, kBytes = kSlots * kSlotBytes, kBarrierBytes = 16 * kSlots;

  __device__ uint32_t data() const { return base + slot * kSlotBytes; }
  __device__ uint32_t filled() const { return barriers + 16 * slot; }
  __device__ uint32_t drained() const { return filled() + 8; }

  __device__ void prepare(int fillers, int drainers) const {
    for (Ring each = *this; each.slot < kSlots; ++each.slot) {
      hopper::barrier_init(each.filled(), fillers);
      hopper::barrier_init(each.drained(), kByLane ? drainers * kWarpSize : drainers);
    }
  }

  __device__ void await_filled() const { hopper::barrier_wait(filled(), lap); }
  __device__ void await_drained() const { hopper::barrier_wait(drained(), lap ^ 1); }

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }

  // By each warp that has read the slot.
  __device__ void release() {
    __syncwarp();
    if (kByLane || is_elected()) hopper::barrier_arrive(drained());
    advance();
  }

  uint32_t base, barriers;
  int slot = 0, lap = 0;
};

struct Fp8 {};

template <typename Cached, int kPaddedHeadSize, int kTileQueries, bool kHasWindow>
struct Block {
  static constexpr bool kIsFp8 = std::is_same_v<Cached, Fp8>;
  using T = std::conditional_t<kIsFp8, __half, Cached>;  // What the tensor cores multiply.
  static constexpr bool kSlides = kHasWindow;
  static constexpr int kFeatures = kPaddedHeadSize, kPanels = kFeatures / 64, kQueries = kTileQueries;
  static constexpr bool kHasFew = kQueries == kFewQueries;
  static constexpr int kConsumers = kHasFew ? 1 : 2;
  // Of a thread's two rows in a product. Few queries are spread over all four warps, and fill only the first.
  static constexpr int kLiveRows = kHasFew ? 1 : 2;
  static constexpr int kConsumerThreads = kConsumers * kGroupThreads,
                       kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kQueryPanelBytes = kConsumers * warpgroup::kRows * kLine;
  // Two of the smallest fit on a processor, or one beside a product that waits there with its weights.
  static constexpr bool kIsSmall = kHasFew && kFeatures == 64;
  static constexpr int kRegisters = !kHasFew ? 168 : kIsSmall ? 128 : 232;
  static constexpr int kWideningRegisters = kIsFp8 ? 16 : 0;
  static constexpr int kProducerRegisters = kHasFew ? 80 : 40 + kWideningRegisters,
                       kConsumerRegisters = kHasFew ? 176 : 232 - kWideningRegisters / 2;
  static constexpr bool kTradesRegisters = kRegisters < kConsumerRegisters;

  // Few queries use every other eight lines, and the next item's lie in between.
  using Queries = Ring<kHasFew ? 2 : 1, 8 * kLine, kIsFp8>;
  using Spans = Ring<kIsSmall || kIsFp8 ? 4 : 6, kPanels * kPanelBytes>;  // Keys and values in turn.
  using Items = Ring<4, sizeof(Item), kIsFp8>;                            // One without rows ends the work.
  static constexpr int kSpansAt = kPanels * kQueryPanelBytes;
  // FP8 keys and values arrive in stages, from which they are widened into the spans.
  static constexpr int kStages = kIsFp8 ? 4 : 0, kStageBytes = kSpan * kFeatures;
  static constexpr int kStagingAt = kSpansAt + Spans::kBytes;
  static constexpr int kItemsAt = kStagingAt + kStages * kStageBytes, kBarriersAt = kItemsAt + Items::kBytes;
  static constexpr int kBytes =
      kBarriersAt + Queries::kBarrierBytes + Spans::kBarrierBytes + Items::kBarrierBytes + 8;
  // Where partial results arrive from a cluster. Its items are one span each, and so leave this free.
  static constexpr int kInboxAt = kSpansAt + 2 * kPanels * kPanelBytes;
  static_assert(kInboxAt + 2 * kFewQueries * (kFeatures + kPartialExtra) * sizeof(float) <= kStagingAt);

  __device__ explicit Block(char* memory)
      : memory(memory),
        queries{address(0), address(kBarriersAt)},
        spans{address(kSpansAt), queries.barriers + Queries::kBarrierBytes},
        items{address(kItemsAt), spans.barriers + Spans::kBarrierBytes} {}

  __device__ uint32_t address(int offset) const { return __cvta_generic_to_shared(memory) + offset; }
  __device__ uint32_t inbox_barrier() const { return address(kBytes - 8); }
  __device__ Item& item() const { return reinterpret_cast<Item*>(memory + kItemsAt)[items.slot]; }

  char* memory;
  Queries queries;
  Spans spans;
  Items items;
};

__device__ inline int first_key(const Problem& problem, int segment) {
  const int grown = max(segment - problem.short_segments, 0);
  return (segment + (grown * grown >> problem.growth_shift)) * kSpan;
}

// Spans that end by this key are whole pages, which the copy engine can bring. The others are gathered by
// row.
__device__ inline int pages_end(const Item& item) {
  return (item.node ? min(item.root, item.last_key) : item.last_key) + 1;
}

// So is the span in which a window starts.
template <typename B>
__device__ bool is_cut(const Item& item, int start) {
  return B::kSlides && start < item.first_key;
}

__device__ inline int row_of(const Problem& problem, int query) {
  return query * problem.group_inverse >> 16;
}

// Where a query stands among all rows' heads, if its tile starts at `row`.
__device__ inline int head_at(const Problem& problem, int row, int kv_head, int query) {
  const int within = row_of(problem, query);
  return ((row + within) * problem.kv_heads + kv_head - within) * problem.group + query;
}

}  // namespace draftline::attention
