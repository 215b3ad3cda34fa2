// A round's experts are a race to read their weights, which cannot begin before the router ends. From then on
// memory is kept busy: the down product starts as the gated one asks for its last weights, beside it.
#include "experts_routing.cuh"
#include "experts_weights.cuh"

namespace draftline::experts {
namespace {

// Warps that gather x. One more fetches the weights.
constexpr int gatherers(int rows) { return rows <= kFewRows ? 1 : 3; }
constexpr int threads(int rows, int warps) { return (warps + 1 + gatherers(rows)) * kWarpSize; }

struct Schedule {
  Tiling tiling;
  int column_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

template <int kRows>
constexpr int kGatherers = gatherers(kRows);

// Starts moving so many columns of the stack into L2. `parts` threads share the work.
__device__ void prefetch_columns(const Product& product, const Schedule& schedule, int first, int count,
                                 int part, int parts) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  const int share = (count + parts - 1) / parts, own = min(share, count - part * share);
  if (own <= 0) return;
  const char* start =
      static_cast<const char*>(product.weight) + int64_t{first + part * share} * schedule.column_bytes;
  if (is_elected()) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start),
                 "r"(own * schedule.column_bytes), "l"(policy));
  }
}

// Lays a tile's rows out as the copy engine would. Other rows go into sums that nobody stores. Packed weights
// go two steps at a time, so an odd last one is followed by zeros.
template <int kRows>
__device__ void gather(const Product& product, const Ring& ring, Tile tile, int pairs_per_row, int gatherer,
                       Stage& stage) {
  constexpr int kPieces = kLineBytes / kVectorBytes, kAtOnce = kGatherers<kRows> * kWarpSize / kPieces;
  const int lane = threadIdx.x % kWarpSize, steps = product.depth / kDepthStep, piece = lane % kPieces;
  const int first_row = (gatherer * kWarpSize + lane) / kPieces;
  const int step_bytes = padded_rows<kRows>(tile.rows) * kLineBytes;
  int sources[kRows / kAtOnce];
  for (int at = 0; at < kRows / kAtOnce; ++at) sources[at] = tile.pairs[min(first_row + at * kAtOnce, tile.rows - 1)];
  for (int& source : sources) source /= pairs_per_row;
#pragma unroll 1
  for (int first = 0; first < steps; first += ring.steps, stage.advance()) {
    stage.wait_until_drained();
#pragma unroll 1
    for (int step = 0; step < min(ring.steps, (steps - first + 1) / 2 * 2); ++step) {
      const char* line = static_cast<const char*>(product.x) + min(first + step, steps - 1) * kLineBytes;
#pragma unroll
      for (int at = 0; at < kRows / kAtOnce; ++at) {
        if (const int row = first_row + at * kAtOnce; row < tile.rows) {
          copy_vector_if(first + step < steps,
                         stage.second() + step * step_bytes + row * kLineBytes + (piece ^ row % 8) * kVectorBytes,
                         line + int64_t{sources[at]} * (steps * kLineBytes) + piece * kVectorBytes);
        }
      }
    }
    barrier_arrive_after_vectors(stage.filled());
  }
}

// A thread's sums are of two columns eight apart, in two rows of each group of eight.
template <typename T, int kRows, typename Weights>
__device__ __forceinline__ void consume(const Product& product, const Weights& weights, const Output& output,
                                        Tile tile, int pairs_per_row, int warp, Stage& stage) {
  constexpr int kLaneRows = (kRows + kWarpSize - 1) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  int pairs[kLaneRows];
  int64_t squares[kLaneRows];
  for (int at = 0; at < kLaneRows; ++at) pairs[at] = tile.pairs[min(at * kWarpSize + lane, tile.rows - 1)];
  for (int at = 0; at < kLaneRows; ++at) {
    squares[at] = product.squares ? product.squares[pairs[at] / pairs_per_row] : 0;
  }
  const float gain = output.gains ? output.gains[tile.expert] : 1.0f;

  std::conditional_t<kRows <= kFewRows, float[kRows / 2], warpgroup::Totals> totals = {};
  weights.template multiply<T, kRows>(warp, tile.rows, stage, totals);

  const bool is_odd = lane / 4 % 2;
  const int column = tile.column + warp * kWarpColumns + lane / 4 + (is_odd ? 7 : 0);
  const auto for_each_cell = [&](auto store) {
#pragma unroll
    for (int cell = 0; cell < kRows / 4; ++cell) {
      const int at = cell / 8, row = cell / 2 * kRowGroup + lane % 4 * 2 + cell % 2;
      if (cell % 8 == 0 && at * kWarpSize >= tile.rows) break;
      const float scale = __shfl_sync(kAllLanes, output.is_gated ? row_scale(product, squares[at]) : gain, row);
      const int64_t offset = int64_t{__shfl_sync(kAllLanes, pairs[at], row)} * product.columns + column;
      const float low = __fmul_rn(totals[cell / 2 * 4 + cell % 2], scale);
      const float high = __fmul_rn(totals[cell / 2 * 4 + cell % 2 + 2], scale);
      const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);  // Makes the columns neighbours.
      store(offset, is_odd ? other : low, is_odd ? high : other, row < tile.rows && column < product.columns);
    }
  };
  T* const out = static_cast<T*>(output.out);
  if (output.is_gated) {
    for_each_cell([&](int64_t offset, float gate, float up, bool is_live) {
      const float feature = output.is_gelu ? activated<T, true>(gate, up) : activated<T, false>(gate, up);
      if (is_live) out[offset >> 1] = rounded_pair<T>(feature, 0).x;
    });
  } else {
    for_each_cell([&](int64_t offset, float first, float second, bool is_live) {
      if (is_live) store_rounded(out + offset, Floats<2>{clamped<T>(first), clamped<T>(second)});
    });
  }
}
#endif

template <int kRows>
constexpr int kMaxThreads = threads(kRows, kRows <= kFewRows ? kMaxWarps : kManyRowsWarps);

template <typename T, int kRows, typename Weights>
__global__ void __launch_bounds__(kMaxThreads<kRows>, kRows <= kFewRows ? 2 : 1)
    experts_product(const __grid_constant__ Weights weights, const __grid_constant__ Product product,
                    const __grid_constant__ Schedule schedule, const __grid_constant__ Routing routing,
                    const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const Ring& ring = weights.ring();
  const Tiling& tiling = schedule.tiling;
  Stage stage(ring, shared);
  const int warp = own_warp(), consumers = tiling.columns / kWarpColumns;
  const int pairs_per_row = routing.pairs / product.rows;
  if (!output.is_gated) let_next_kernel_start();
  if (warp == consumers) {
    if (const int at = threadIdx.x % kWarpSize; at < ring.stages) {
      barrier_init(stage.filled(at), 1 + kGatherers<kRows> * kWarpSize);
      barrier_init(stage.drained(at), consumers);
    }
    publish_barriers();
    weights.prefetch_maps();
  }
  if (warp == 0 && output.knobs & 2 && output.is_gated && routing.router.logits && routing.router.routed < routing.experts) {
    prefetch_columns(product, schedule, routing.router.routed * product.columns, product.columns, blockIdx.x, gridDim.x);
  }
  if (warp == 0 && output.is_gated && output.ahead) {
    prefetch_columns(product, schedule, 0, min(output.ahead / schedule.column_bytes, routing.experts * product.columns), blockIdx.x, gridDim.x);
  }
  const Groups groups = find_groups(routing, output.is_gated, reinterpret_cast<int32_t*>(shared + ring.bytes));
  if (output.knobs & 1) let_next_kernel_start();
  const auto for_each_tile = [&](auto visit) {
    for_own_tiles<kRows>(routing, groups, tiling, [&](Tile tile) { return visit(tile), true; });
  };

  if (warp == consumers) {
    for_each_tile([&](Tile tile) {
      weights.fetch(tile.expert * product.columns + tile.column, tile.rows < tiling.rows, stage);
    });
    let_next_kernel_start();
  } else if (warp > consumers) {
    bool first = true;
    for_each_tile([&](Tile tile) {
      if (first) wait_for_previous_kernel();
      first = false;
      gather<kRows>(product, ring, tile, pairs_per_row, warp - consumers - 1, stage);
    });
    wait_for_previous_kernel();
    wait_for_vectors();
  } else {
    if (int left = output.ahead; !output.is_gated && left > 0) {
      for_own_tiles<kRows>(routing, groups, tiling, [&](Tile tile) {
        const int count = min(tiling.columns, product.columns - tile.column);
        prefetch_columns(product, schedule, tile.expert * product.columns + tile.column, count, warp, consumers);
        return (left -= tiling.columns * schedule.column_bytes) > 0;
      });
    }
    for_each_tile([&](Tile tile) {
      wait_for_previous_kernel();
      consume<T, kRows>(product, weights, output, tile, pairs_per_row, warp, stage);
    });
  }
#else
  __trap();
#endif
}

template <typename T, int kRows, typename Weights>
void launch(const Product& product, const PackedTile& tile, const Routing& routing, const Output& output,
            cudaStream_t stream) {
  const int columns = tile.warps * kWarpColumns, across = ceil_div(product.columns, columns);
  const int64_t most_tiles =
      int64_t{across} * std::min(routing.pairs, routing.experts + routing.pairs / tile.rows);
  const int blocks = std::min<int64_t>(most_tiles, (output.knobs & 4 ? 2 : 1) * hopper::processor_count());
  const Weights weights(product, tile, routing.experts * product.columns, ceil_div(most_tiles, blocks));
  const int column_bytes = ceil_div(int64_t{product.depth} * tile.bits, kLineBits) * kLineBytes;
  int bytes = weights.ring().bytes + groups_bytes(routing);
  if (output.knobs & 8) bytes = std::max(bytes, 114 * 1024);
  hopper::launch_early(experts_product<T, kRows, Weights>, {blocks, threads(kRows, tile.warps), bytes}, stream,
                       weights, product, Schedule{{tile.rows, columns, across}, column_bytes}, routing, output);
  check_launch("experts_product");
}

template <typename T>
auto launcher(const PackedTile& tile) {
  if (tile.scales) return tile.rows == 8 ? launch<T, 8, PackedWeights> : launch<T, 16, PackedWeights>;
  if (tile.rows > kFewRows) return launch<T, kMaxRows, DenseWeights>;
  return tile.rows == 8 ? launch<T, 8, DenseWeights> : launch<T, 16, DenseWeights>;
}

}  // namespace

void launch(const Product& product, const PackedTile& tile, const Routing& routing, const Output& output,
            cudaStream_t stream) {
  const bool is_half = product.type == FloatType::kFloat16;
  (is_half ? launcher<__half>(tile) : launcher<__nv_bfloat16>(tile))(product, tile, routing, output, stream);
}

}  // namespace draftline::experts
