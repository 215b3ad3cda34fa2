// The warpgroup that takes attention's items, and brings their queries, keys and values into shared memory.
#pragma once

#include "attention_block.cuh"

namespace draftline::attention {

// Rows of a head's features are named by their number in a tensor, or else are one of these.
constexpr int kZeros = -1, kLeftAlone = -2;

// A warp copies `kRows` rows, whose sources its first lanes know, to `lines`; eight rows start each `kStride`
// lines.
template <typename B, int kRows, int kStride, bool kMayLeave = false>
__device__ void gather(const Problem& problem, const void* tensor, int source, uint32_t lines,
                       int panel_bytes) {
  constexpr int kPieces = B::kFeatures / 8, kRowsAtOnce = kWarpSize / kPieces;
  const int piece = threadIdx.x % kPieces, first_row = threadIdx.x % kWarpSize / kPieces;
  const bool is_inside = 8 * piece < problem.head_size;
  const char* features = static_cast<const char*>(tensor) + (is_inside ? piece * kVectorBytes : 0);
  const uint32_t row_bytes = 2 * problem.head_size;
  const uint32_t first =
      lines + piece / 8 * panel_bytes + first_row * kLine + (piece % 8 ^ first_row) * kVectorBytes;
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce) {
    const int from = __shfl_sync(kAllLanes, source, row + first_row);
    if (kMayLeave && from == kLeftAlone) continue;
    copy_piece((first ^ row % 8 * kVectorBytes) + (row / 8 * kStride + row % 8) * kLine,
               features + uint64_t{static_cast<uint32_t>(max(from, 0))} * row_bytes, is_inside && from >= 0);
  }
}

// Query q of a warpgroup's is in line q % 8 of warp q / 8 % 4, or, from 32 on, eight lines further.
template <typename B>
__device__ int query_source(const Problem& problem, const Item& item) {
  const int query = B::kHasFew ? threadIdx.x / kWarpSize * 8 + threadIdx.x % 8 : threadIdx.x;
  return query < item.rows * problem.group ? head_at(problem, item.row, item.kv_head, query) : kZeros;
}

template <typename B>
__device__ void load_queries(const Problem& problem, int source, typename B::Queries& ring) {
  const int warp = threadIdx.x / kWarpSize, line = B::kHasFew ? 16 * warp : warp / 2 * 64 + warp % 2 * 8;
  gather<B, B::kQueries / 4, 16>(problem, problem.queries, source, ring.data() + line * kLine,
                                 B::kQueryPanelBytes);
  arrive_after_copies(ring.filled());
  ring.advance();
}

// Around the item's keys come zeros, since a weight of 0 would not cancel whatever else the cache holds.
template <typename B>
__device__ int source_of(const Problem& problem, const Item& item, int key) {
  if (key > item.last_key || is_cut<B>(item, key)) return kZeros;
  if (item.node && key > item.root) {
    key = item.root + problem.ancestors[item.node * problem.path_length + key - item.root];
  }
  const int page = problem.block_table[item.slot * problem.table_width + key / kPageKeys];
  return (page * kPageKeys + key % kPageKeys) * problem.kv_heads + item.kv_head;
}

template <typename B, bool kMayLeave>
__device__ void gather_span(const Problem& problem, int source, typename B::Spans& ring) {
  const int lines = threadIdx.x / kWarpSize * kWarpSize * kLine;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn, ring.advance()) {
    ring.await_drained();
    gather<B, kWarpSize, 8, kMayLeave>(problem, turn ? problem.values : problem.keys, source,
                                       ring.data() + lines, kPanelBytes);
    if (!kMayLeave) arrive_after_copies(ring.filled());
  }
}

// Each warp brings two pages.
template <typename B>
__device__ void copy_span(const Problem& problem, const Maps& maps, const Item& item, int start,
                          typename B::Spans& ring) {
  const int first = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize * 2, 0);
  const int32_t* pages = problem.block_table + item.slot * problem.table_width + start / kPageKeys + first;
  const int cells[] = {pages[0] * kPageKeys, pages[1] * kPageKeys};
#pragma unroll
  for (int turn = 0; turn < 2; ++turn, ring.advance()) {
    ring.await_drained();
    if (is_elected()) {
      arrive_expecting(ring.filled(), kWarpSize, kWarpSize * B::kPanels * kLine);
#pragma unroll
      for (int box = 0; box < 2 * B::kPanels; ++box) {
        const int page = box / B::kPanels, panel = box % B::kPanels;
        copy_page<B::kHasFew>(ring.data() + panel * kPanelBytes + (first + page) * kPageKeys * kLine,
                              turn ? maps.values : maps.keys, 64 * panel, item.kv_head, cells[page],
                              ring.filled());
      }
    }
    __syncwarp();
  }
}

// A block's first item. What earlier passes wrote of its keys loads while the kernel before still runs.
// Returns the first key that is still to load.
template <typename B>
__device__ int start_early(const Problem& problem, const Maps& maps, const Item& item, int start, B& block) {
  for (; !block.spans.lap && start + kSpan <= min(item.root, pages_end(item)) && !is_cut<B>(item, start);
       start += kSpan) {
    copy_span<B>(problem, maps, item, start, block.spans);
  }
  const bool has_more = !block.spans.lap && start <= item.last_key;
  const int key = start + threadIdx.x, source = has_more ? source_of<B>(problem, item, key) : kZeros;
  const bool is_new = source >= 0 && key >= item.root;
  auto ahead = block.spans;
  if (has_more) gather_span<B, true>(problem, is_new ? kLeftAlone : source, ahead);
  int query = query_source<B>(problem, item);
  asm volatile("" : "+r"(query));  // Worked out before the wait.
  hopper::wait_for_previous_kernel();
  load_queries<B>(problem, query, block.queries);
  if (!has_more) return start;
  // A tile's few new keys are not worth the warps' shuffles: each thread copies its own.
  const uint32_t line = threadIdx.x * kLine + threadIdx.x % 8 * kVectorBytes;
#pragma unroll
  for (int turn = 0; turn < 2; ++turn, block.spans.advance()) {
    const char* row =
        static_cast<const char*>(turn ? problem.values : problem.keys) + 2ll * source * problem.head_size;
#pragma unroll
    for (int piece = 0; is_new && piece < B::kFeatures / 8; ++piece) {
      const bool is_inside = 8 * piece < problem.head_size;
      copy_piece(block.spans.data() + piece / 8 * kPanelBytes + (line ^ piece % 8 * kVectorBytes),
                 row + (is_inside ? piece * kVectorBytes : 0), is_inside);
    }
    arrive_after_copies(block.spans.filled());
  }
  return start + kSpan;
}

// The first warp copies items into the block's ring, each of its first lanes a word.
constexpr int kItemWords = sizeof(Item) / sizeof(int), kHeadWord = offsetof(Item, kv_head) / sizeof(int);

__device__ inline int item_word(const Problem& problem, int index, int kv_head) {
  const int word = threadIdx.x % kItemWords;
  return word == kHeadWord ? kv_head : reinterpret_cast<const int*>(problem.items + index)[word];
}

template <typename B>
__device__ void publish_item(const B& block, int word) {
  if (threadIdx.x < kItemWords) {
    reinterpret_cast<int*>(&block.item())[threadIdx.x] = word;
    hopper::barrier_arrive(block.items.filled());  // By each lane, an order that racecheck can follow.
  }
  __syncwarp();
}

// Returns how many items there are to draw from, or 0 if the blocks' first ones are all.
template <typename B>
__device__ int publish_first_item(const Problem& problem, const B& block) {
  // Both candidates load together with the counters that choose between them.
  const int count = problem.counters->items * problem.kv_heads, is_clustered = problem.counters->is_clustered;
  const int listed = item_word(problem, blockIdx.x / problem.kv_heads, blockIdx.x % problem.kv_heads);
  int word = blockIdx.x < count ? listed : 0;
  if (B::kHasFew && problem.cluster) {
    const int cluster = blockIdx.x / problem.cluster;
    const int index = cluster / problem.kv_heads * problem.cluster + blockIdx.x % problem.cluster;
    const int own = item_word(problem, index, cluster % problem.kv_heads);
    if (is_clustered) word = blockIdx.x < count ? own : 0;
  }
  publish_item(block, word);
  return count > gridDim.x ? count : 0;
}

// Each item draws once, so the counter is back at 0 for the next layer.
template <typename B>
__device__ void publish_next_item(const Problem& problem, const B& block, int count) {
  int number = count;
  if (count && threadIdx.x == 0) number = gridDim.x + atomicInc(&problem.counters->handed_out, count - 1);
  number = __shfl_sync(kAllLanes, number, 0);
  const int word =
      number < count ? item_word(problem, number / problem.kv_heads, number % problem.kv_heads) : 0;
  block.items.await_drained();
  publish_item(block, word);
}

template <typename B>
__device__ void produce(const Problem& problem, const Maps& maps, B block, int count) {
  for (bool is_early = B::kHasFew; block.items.await_filled(), block.item().rows; is_early = false) {
    const Item& item = block.item();
    const int first = first_key(problem, item.segment);
    const int last = max(item.last_key, first);  // An item without keys takes a span of zeros.
    for (int start = is_early ? start_early(problem, maps, item, first, block) : first; start <= last;
         start += kSpan) {
      if (start + kSpan <= pages_end(item) && !is_cut<B>(item, start)) {
        copy_span<B>(problem, maps, item, start, block.spans);
      } else {
        gather_span<B, false>(problem, source_of<B>(problem, item, start + threadIdx.x), block.spans);
      }
      if (start == first && !is_early) {  // Only now, since the item before may still need their place.
        block.queries.await_drained();
        load_queries<B>(problem, query_source<B>(problem, item), block.queries);
      }
    }
    block.items.release();
    if (threadIdx.x < kWarpSize) publish_next_item(problem, block, count);
  }
  wait_for_copies();
}

}  // namespace draftline::attention
