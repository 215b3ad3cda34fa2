// One kernel for prompts, decoding, drafts and trees, so that they cannot differ in a bit. A block stays on its
// processor and takes item after item. One warpgroup gathers spans of keys and values from their pages into a
// ring of shared memory; the others multiply. With many queries two of them take turns on the tensor cores, each
// doing its softmax during the other's turn. With few there is one, and the race is to read the cache.
#include "attention.h"

#include "attention_results.cuh"
#include "hopper.cuh"
#include "tensor_map.h"

#ifndef SMALL_SLOTS
#define SMALL_SLOTS 6
#endif
namespace draftline::attention {
namespace {

constexpr int kPageKeys = 16;
constexpr int kLine = 128;  // Bytes. An operand is panels of 64 features, in which each row is one line.
constexpr int kPanelBytes = kSpan * kLine;
constexpr int kGroupThreads = warpgroup::kThreads;

struct Maps {
  CUtensorMap keys, values;
};

// A box is one panel of a page. Features past the head's size read as zeros.
CUtensorMap map_of_cache(const Problem& problem, const void* entries) {
  const cuuint64_t sizes[] = {cuuint64_t(problem.head_size), cuuint64_t(problem.kv_heads), cuuint64_t(problem.cells)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {64, 1, kPageKeys};
  return swizzled_map(entries, sizes, strides, box,
                      problem.head_size > 64 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

template <int kSlots, int kSlotBytes>
struct Ring {
  static constexpr int kCount = kSlots, kBytes = kSlots * kSlotBytes, kBarrierBytes = 16 * kSlots;

  __device__ uint32_t data() const { return base + slot * kSlotBytes; }
  __device__ uint32_t filled() const { return barriers + 16 * slot; }
  __device__ uint32_t drained() const { return filled() + 8; }

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }

  uint32_t base, barriers;
  int slot = 0, lap = 0;
};

template <typename Type, int kPaddedHeadSize, int kTileQueries>
struct Block {
  using T = Type;
  static constexpr int kFeatures = kPaddedHeadSize, kPanels = kFeatures / 64, kQueries = kTileQueries;
  static constexpr int kConsumers = kQueries == kManyQueries ? 2 : 1;
  // Of a thread's two rows in a product. Few queries are spread over all four warps, and so fill only the first.
  static constexpr int kLiveRows = kConsumers;
  static constexpr int kConsumerThreads = kConsumers * kGroupThreads, kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kQueryPanelBytes = kConsumers * warpgroup::kRows * kLine;
  // The smallest block leaves room on its processor for a product, which can then load its weights early.
  static constexpr bool kIsSmall = kConsumers == 1 && kFeatures == 64;
  static constexpr int kRegisters = kConsumers == 2 ? 168 : kIsSmall ? 152 : 232;

  using Queries = Ring<2 / kConsumers, kPanels * kQueryPanelBytes>;
  using Spans = Ring<kIsSmall ? SMALL_SLOTS : 6, kPanels * kPanelBytes>;  // Keys and values in turn.
  using Tickets = Ring<2, 8>;                    // The number of the next item.
  static constexpr int kTicketsAt = Queries::kBytes + Spans::kBytes, kBarriersAt = kTicketsAt + Tickets::kBytes;
  static constexpr int kBytes = kBarriersAt + Queries::kBarrierBytes + Spans::kBarrierBytes + Tickets::kBarrierBytes;

  __device__ explicit Block(uint32_t base)
      : queries{base, base + kBarriersAt},
        spans{base + Queries::kBytes, queries.barriers + Queries::kBarrierBytes},
        tickets{base + kTicketsAt, spans.barriers + Spans::kBarrierBytes} {}

  Queries queries;
  Spans spans;
  Tickets tickets;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

// Barriers that threads meet at. 0 is the whole block's.
constexpr int kResultsBarrier = 1, kFirstTurnBarrier = 2;

__device__ int first_key(const Problem& problem, int segment) {
  const int grown = max(segment - problem.short_segments, 0);
  return (segment + (grown * grown >> problem.growth_shift)) * kSpan;
}

template <typename Ring>
__device__ void prepare(Ring ring, int fillers, int drainers) {
  if ((ring.slot = threadIdx.x) < Ring::kCount) {
    barrier_init(ring.filled(), fillers);
    barrier_init(ring.drained(), drainers);
  }
}

template <typename Ring>
__device__ void release(Ring& ring) {
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) barrier_arrive(ring.drained());
  ring.advance();
}

template <typename Tickets>
__device__ int take_ticket(Tickets& tickets) {
  int number;
  barrier_wait(tickets.filled(), tickets.lap);
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(number) : "r"(tickets.data()) : "memory");
  release(tickets);
  return number;
}

// Each item draws once, so the counter is back at 0 for the next layer.
template <typename Tickets>
__device__ void draw_ticket(const Problem& problem, const Tickets& tickets, int count) {
  const int number = gridDim.x + atomicInc(&problem.counters->handed_out, count - 1);
  barrier_wait(tickets.drained(), tickets.lap ^ 1);
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(tickets.data()), "r"(number) : "memory");
  barrier_arrive(tickets.filled());
}

// Rows of a head's features are named by their number in a tensor, or else are one of these.
constexpr int kZeros = -1, kLeftAlone = -2;

// A warp copies `kRows` rows, whose sources its first lanes know, to `lines`; eight rows start each `kStride` lines.
template <typename B, int kRows, int kStride, bool kMayLeave = false>
__device__ void gather(const Problem& problem, const void* tensor, int source, uint32_t lines, int panel_bytes) {
  constexpr int kPieces = B::kFeatures / 8, kRowsAtOnce = kWarpSize / kPieces;
  const int piece = threadIdx.x % kPieces, first_row = threadIdx.x % kWarpSize / kPieces;
  const bool is_inside = 8 * piece < problem.head_size;
  const char* features = static_cast<const char*>(tensor) + (is_inside ? piece * kVectorBytes : 0);
  const uint32_t row_bytes = 2 * problem.head_size;
  const uint32_t first = lines + piece / 8 * panel_bytes + first_row * kLine + (piece % 8 ^ first_row) * kVectorBytes;
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce) {
    const int from = __shfl_sync(kAllLanes, source, row + first_row);
    if (kMayLeave && from == kLeftAlone) continue;
    copy_piece((first ^ row % 8 * kVectorBytes) + (row / 8 * kStride + row % 8) * kLine,
               features + uint64_t{static_cast<uint32_t>(max(from, 0))} * row_bytes, is_inside && from >= 0);
  }
}

// Query q of a warpgroup's is row q / 32 of the threads that hold line q % 8 of warp q / 8 % 4.
template <typename B>
__device__ void load_queries(const Problem& problem, const Item& item, int kv_head, typename B::Queries& ring) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int query = B::kConsumers == 1 ? 8 * warp + lane % 8 : 32 * warp + lane;
  const int line = B::kConsumers == 1 ? 16 * warp : warp / 2 * 64 + warp % 2 * 8;
  const int source = query < item.rows * problem.group ? head_at(problem, item.row, kv_head, query) : kZeros;
  barrier_wait(ring.drained(), ring.lap ^ 1);
  gather<B, B::kQueries / 4, 16>(problem, problem.queries, source, ring.data() + line * kLine, B::kQueryPanelBytes);
  arrive_after_copies(ring.filled());
  ring.advance();
}

// Past the last key come zeros, since a weight of 0 would not cancel whatever else the cache holds.
__device__ int source_of(const Problem& problem, const Item& item, int kv_head, int key) {
  if (key > item.last_key) return kZeros;
  if (item.node && key > item.root) {
    key = item.root + problem.ancestors[item.node * problem.path_length + key - item.root];
  }
  const int page = problem.block_table[item.slot * problem.table_width + key / kPageKeys];
  return (page * kPageKeys + key % kPageKeys) * problem.kv_heads + kv_head;
}

template <typename B, bool kMayLeave>
__device__ void gather_span(const Problem& problem, int source, typename B::Spans& ring, bool is_complete) {
  const int lines = threadIdx.x / kWarpSize * kWarpSize * kLine;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn, ring.advance()) {
    barrier_wait(ring.drained(), ring.lap ^ 1);
    gather<B, kWarpSize, 8, kMayLeave>(problem, turn ? problem.values : problem.keys, source, ring.data() + lines,
                                       kPanelBytes);
    if (is_complete) arrive_after_copies(ring.filled());
  }
}

// Spans that end by this key are whole pages, which the copy engine can bring. The others are gathered by row.
__device__ int pages_end(const Item& item) {
#ifdef NO_TMA
  return 0;
#endif
  return (item.node ? min(item.root, item.last_key) : item.last_key) + 1;
}

// Each warp brings two pages.
template <typename B>
__device__ void copy_span(const Problem& problem, const Maps& maps, const Item& item, int kv_head, int start,
                          typename B::Spans& ring) {
  const int first = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize * 2, 0);
  const int32_t* pages = problem.block_table + item.slot * problem.table_width + start / kPageKeys + first;
  const int cells[] = {pages[0] * kPageKeys, pages[1] * kPageKeys};
#pragma unroll
  for (int turn = 0; turn < 2; ++turn, ring.advance()) {
    barrier_wait(ring.drained(), ring.lap ^ 1);
    if (is_elected()) {
      arrive_expecting(ring.filled(), kWarpSize, kWarpSize * B::kPanels * kLine);
#pragma unroll
      for (int box = 0; box < 2 * B::kPanels; ++box) {
        const int page = box / B::kPanels, panel = box % B::kPanels;
        copy_page(ring.data() + panel * kPanelBytes + (first + page) * kPageKeys * kLine,
                  turn ? maps.values : maps.keys, 64 * panel, kv_head, cells[page], ring.filled());
      }
    }
    __syncwarp();
  }
}

// A block's first item. What earlier passes wrote of its keys loads while the kernel before still runs.
// Returns the first key that is still to load.
template <typename B>
__device__ int start_early(const Problem& problem, const Maps& maps, const Item& item, int kv_head, int start,
                           B& block) {
  for (; !block.spans.lap && start + kSpan <= min(item.root, pages_end(item)); start += kSpan) {
    copy_span<B>(problem, maps, item, kv_head, start, block.spans);
  }
  const bool has_more = !block.spans.lap && start <= item.last_key;
  const int key = start + threadIdx.x, source = has_more ? source_of(problem, item, kv_head, key) : kZeros;
  const bool is_new = source >= 0 && key >= item.root;
  auto ahead = block.spans;
  if (has_more) gather_span<B, true>(problem, is_new ? kLeftAlone : source, ahead, false);
  wait_for_previous_kernel();
  let_next_kernel_start();
  load_queries<B>(problem, item, kv_head, block.queries);
  if (!has_more) return start;
  if (__any_sync(kAllLanes, is_new)) {
    gather_span<B, true>(problem, is_new ? source : kLeftAlone, block.spans, true);
  } else {
    for (int turn = 0; turn < 2; ++turn, block.spans.advance()) arrive_after_copies(block.spans.filled());
  }
  return start + kSpan;
}

template <typename B>
__device__ void produce(const Problem& problem, const Maps& maps, B block, int count) {
  for (int number = blockIdx.x; number < count; number = take_ticket(block.tickets)) {
    const Item item = problem.items[number / problem.kv_heads];
    const int kv_head = number % problem.kv_heads;
    int start = first_key(problem, item.segment);
    const int last = max(item.last_key, start);  // An item without keys takes a span of zeros.
    if (B::kConsumers == 1 && number == blockIdx.x) {
      start = start_early(problem, maps, item, kv_head, start, block);
    } else {
      load_queries<B>(problem, item, kv_head, block.queries);
    }
    for (; start + kSpan <= pages_end(item); start += kSpan) {
      copy_span<B>(problem, maps, item, kv_head, start, block.spans);
    }
    for (; start <= last; start += kSpan) {
      gather_span<B, false>(problem, source_of(problem, item, kv_head, start + threadIdx.x), block.spans, true);
    }
    if (count <= gridDim.x) break;
    if (threadIdx.x == 0) draw_ticket(problem, block.tickets, count);
    __syncwarp();
  }
  wait_for_copies();
}

template <typename Ring>
__device__ void await(const Ring& ring, bool is_gathered) {
  barrier_wait(ring.filled(), ring.lap);
#ifndef NO_FENCE
  if (is_gathered) fence_tensor_cores();
#endif
}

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
__device__ void add_values(B& block, bool is_gathered, uint32_t (&weights)[kSpan / 4], float (&sums)[B::kFeatures / 2]) {
  const uint64_t values = describe_panels(block.spans.data(), kPanelBytes);
  warpgroup::pin(sums);
#pragma unroll
  for (uint32_t& weight : weights) asm volatile("" : "+r"(weight)::"memory");
  await(block.spans, is_gathered);
  warpgroup::begin_batch();
#pragma unroll
  for (int step = 0; step < kSpan / 16; ++step) weigh<typename B::T>(sums, weights + 4 * step, values + step * 16 * kLine / 16);
  warpgroup::end_batch();
  warpgroup::wait_for_batches<0>();
  warpgroup::pin(sums);
  release(block.spans);
}

// `query` is this thread's first in the tile.
template <typename B>
__device__ void attend_item(const Problem& problem, const Item& item, B& block, int consumer, int query,
                            Row<B::kFeatures / 2> (&rows)[B::kLiveRows]) {
  const int last_key = item.last_key;
  // `start_early` gathers the root's span too.
  const int gathered_from = B::kConsumers == 1 ? min(item.root, pages_end(item)) : pages_end(item);
  int limits[B::kLiveRows];
#pragma unroll
  for (int row = 0; row < B::kLiveRows; ++row) {
    const int within = min((query + 32 * row) / problem.group, item.rows - 1);
    limits[row] = min(problem.positions[item.row + within], last_key) - threadIdx.x % 4 * 2;
  }
  float sums[B::kFeatures / 2] = {};
  int segment = item.segment, start = first_key(problem, segment);
  if constexpr (B::kConsumers == 1) wait_for_previous_kernel(), let_next_kernel_start();
  await(block.queries, true);
  do {
    const int end = min(first_key(problem, ++segment), last_key + 1);
    do {
      const bool is_gathered = start + kSpan > gathered_from;
      float scores[kSpan / 2];
      uint32_t weights[kSpan / 4] = {};
      await(block.spans, is_gathered);
#ifndef NO_TURNS
      if constexpr (B::kConsumers == 2) sync_threads(kFirstTurnBarrier + consumer, B::kConsumerThreads);
#endif
      start_scores(block, consumer, scores);
#ifndef NO_TURNS
      if constexpr (B::kConsumers == 2) pass_threads(kFirstTurnBarrier + 1 - consumer, B::kConsumerThreads);
#endif
      warpgroup::wait_for_batches<0>();
      warpgroup::pin(scores);
      release(block.spans);
      if (start + kSpan > last_key) release(block.queries);
      if (__any_sync(kAllLanes, min(limits[0], limits[B::kLiveRows - 1]) - start < kSpan - 7)) {
#pragma unroll
        for (int row = 0; row < B::kLiveRows; ++row) rows[row].hide(scores, row, limits[row] - start);
      }
#pragma unroll
      for (int row = 0; row < B::kLiveRows; ++row) {
        rows[row].template absorb<typename B::T>(scores, row, problem.scale, weights, sums);
      }
      add_values(block, is_gathered, weights, sums);
    } while ((start += kSpan) < end);
#pragma unroll
    for (int row = 0; row < B::kLiveRows; ++row) rows[row].end_segment(row, sums);
  } while (start <= last_key);
}

template <typename B>
__device__ void consume(const Problem& problem, B block, int count) {
  const int thread = threadIdx.x - kGroupThreads;
  const int consumer = B::kConsumers == 1 ? 0 : __shfl_sync(kAllLanes, thread / kGroupThreads, 0);
  const int query = 64 * consumer + thread % kGroupThreads / 4;
#ifndef NO_TURNS
  if (consumer == 1) pass_threads(kFirstTurnBarrier, B::kConsumerThreads);
#endif
  for (int number = blockIdx.x; number < count; number = take_ticket(block.tickets)) {
    Row<B::kFeatures / 2> rows[B::kLiveRows];
    attend_item(problem, problem.items[number / problem.kv_heads], block, consumer, query, rows);
    const Item item = problem.items[number / problem.kv_heads];
    const int kv_head = number % problem.kv_heads;
#pragma unroll
    for (int row = 0; row < B::kLiveRows; ++row) {
      const bool is_live = query + 32 * row < item.rows * problem.group;
      const int head = head_at(problem, item.tile_items == 1 ? item.row : item.partial, kv_head, query + 32 * row);
      if (item.tile_items == 1) {
        store_result<typename B::T>(problem, rows[row], head, is_live);
      } else if (is_live) {
        store_partial(problem, rows[row], head);
      }
    }
    if (item.tile_items > 1) {
      unsigned* finished = problem.counters->finished + item.tile * problem.kv_heads + kv_head;
      sync_threads(kResultsBarrier, B::kConsumerThreads);
      const bool is_last = thread == 0 && count_in(finished, item.tile_items - 1) == item.tile_items - 1;
      if (sync_and_vote(kResultsBarrier, B::kConsumerThreads, is_last)) {
        fold_partials<typename B::T, B::kFeatures, B::kIsSmall ? 10 : 16>(problem, item, kv_head, thread,
                                                                          B::kConsumerThreads);
      }
    }
    if (count <= gridDim.x) break;
  }
#ifndef NO_TURNS
  if (B::kConsumers == 2 && consumer == 0) sync_threads(kFirstTurnBarrier, B::kConsumerThreads);
#endif
}
#endif

template <typename B>
__global__ void __maxnreg__(B::kRegisters) attend(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const B block(static_cast<uint32_t>(__cvta_generic_to_shared(shared)));
  prepare(block.queries, kGroupThreads, B::kConsumerThreads / kWarpSize);
  prepare(block.spans, kGroupThreads, B::kConsumerThreads / kWarpSize);
  prepare(block.tickets, 1, B::kThreads / kWarpSize);
  fence_tensor_cores();
  if (threadIdx.x == kWarpSize) prefetch_map(maps.keys), prefetch_map(maps.values);
  if (B::kConsumers == 2 || !problem.starts_early) {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }
  // There is always an item, so some block waits for the kernel before, as the one after relies on.
  const int count = problem.counters->items * problem.kv_heads;
  if (blockIdx.x >= count) return;
  __syncthreads();
  if (__shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0) == 0) {
    if constexpr (B::kConsumers == 2) warpgroup::shrink_registers_to<40>();
    produce(problem, maps, block, count);
  } else {
    if constexpr (B::kConsumers == 2) warpgroup::grow_registers_to<232>();
    consume(problem, block, count);
  }
#else
  __trap();
#endif
}

template <typename B>
void launch_blocks(const Problem& problem, cudaStream_t stream) {
  const Maps maps{map_of_cache(problem, problem.keys), map_of_cache(problem, problem.values)};
  hopper::launch_early(attend<B>, {hopper::processor_count(), B::kThreads, B::kBytes}, stream, maps, problem);
  check_launch("attention");
}

template <typename T, int kFeatures>
void launch_for_tile(const Problem& problem, int tile_queries, cudaStream_t stream) {
  if (tile_queries == kFewQueries) return launch_blocks<Block<T, kFeatures, kFewQueries>>(problem, stream);
  launch_blocks<Block<T, kFeatures, kManyQueries>>(problem, stream);
}

template <typename T>
void launch_for_head(const Problem& problem, int tile_queries, cudaStream_t stream) {
  if (padded_head_size(problem.head_size) == 64) return launch_for_tile<T, 64>(problem, tile_queries, stream);
  launch_for_tile<T, 128>(problem, tile_queries, stream);
}

}  // namespace

void launch(const Problem& problem, int tile_queries, cudaStream_t stream) {
  if (problem.type == FloatType::kFloat16) return launch_for_head<__half>(problem, tile_queries, stream);
  launch_for_head<__nv_bfloat16>(problem, tile_queries, stream);
}

}  // namespace draftline::attention
