// A round's experts are a race to read their weights, which cannot begin before the router ends. So the gated
// product routes for itself, and the down product loads its first weights while that one still runs.
#include "experts_routing.cuh"
#include "experts_weights.cuh"

namespace draftline::experts {
namespace {

// With no more shared memory, two blocks fit on a processor.
constexpr int kHalfSharedBytes = 113 * 1024;

struct Schedule {
  Tiling tiling;
  int64_t expert_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

// For all blocks together.
__device__ void prefetch_expert(const Product& product, const Schedule& schedule, int expert) {
  const char* weights = static_cast<const char*>(product.weight) + expert * schedule.expert_bytes;
  const int64_t stride = gridDim.x * blockDim.x * kLineBytes;
#pragma unroll 1
  for (int64_t at = (blockIdx.x * blockDim.x + threadIdx.x) * kLineBytes; at < schedule.expert_bytes;
       at += stride) {
    prefetch_line(weights + at);
  }
}

// Lays a tile's rows out as the copy engine would. Other rows go into sums that nobody stores. Packed weights
// go two steps at a time, so an odd last one is followed by zeros.
template <int kRows>
__device__ void gather(const Product& product, const Ring& ring, Tile tile, int pairs_per_row, Stage& stage) {
  constexpr int kPieces = kLineBytes / kVectorBytes, kAtOnce = kWarpSize / kPieces;
  const int lane = threadIdx.x % kWarpSize, steps = product.depth / kDepthStep, piece = lane % kPieces;
  int sources[kRows / kAtOnce];
  for (int at = 0; at < kRows / kAtOnce; ++at)
    sources[at] = tile.pairs[min(at * kAtOnce + lane / kPieces, tile.rows - 1)];
  for (int& source : sources) source /= pairs_per_row;
#pragma unroll 1
  for (int first = 0; first < steps; first += ring.steps, stage.advance()) {
    stage.wait_until_drained();
#pragma unroll 1
    for (int step = 0; step < min(ring.steps, (steps - first + 1) / 2 * 2); ++step) {
      const char* line = static_cast<const char*>(product.x) + min(first + step, steps - 1) * kLineBytes;
#pragma unroll
      for (int at = 0; at < kRows / kAtOnce; ++at) {
        if (const int row = at * kAtOnce + lane / kPieces; row < tile.rows) {
          const int place = (step * kRows + row) * kLineBytes + (piece ^ row % 8) * kVectorBytes;
          copy_vector_if(first + step < steps, stage.second() + place,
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
  const int lane = threadIdx.x % kWarpSize, lanes_pair = tile.pairs[min(lane, tile.rows - 1)];
  const int64_t squares = product.squares ? product.squares[lanes_pair / pairs_per_row] : 0;
  const float gain = output.gains ? output.gains[tile.expert] : 1.0f;

  float totals[kRows / 2] = {};
  weights.template multiply<T, kRows>(warp, stage, totals);

  const bool is_odd = lane / 4 % 2;
  const int column = tile.column + warp * kWarpColumns + lane / 4 + (is_odd ? 7 : 0);
  const float lanes_scale = output.is_gated ? row_scale(product, squares) : gain;
  T* const out = static_cast<T*>(output.out);
#pragma unroll
  for (int cell = 0; cell < kRows / 4; ++cell) {
    const int row = cell / 2 * kRowGroup + lane % 4 * 2 + cell % 2;
    const float scale = __shfl_sync(kAllLanes, lanes_scale, row);
    const int64_t offset = int64_t{__shfl_sync(kAllLanes, lanes_pair, row)} * product.columns + column;
    const float low = __fmul_rn(totals[cell / 2 * 4 + cell % 2], scale);
    const float high = __fmul_rn(totals[cell / 2 * 4 + cell % 2 + 2], scale);
    // One exchange makes the columns neighbours.
    const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
    const float first = is_odd ? other : low, second = is_odd ? high : other;
    const bool is_live = row < tile.rows && column < product.columns;
    if (output.is_gated) {
      const float feature =
          output.is_gelu ? activated<T, true>(first, second) : activated<T, false>(first, second);
      if (is_live) out[offset >> 1] = rounded_pair<T>(feature, 0).x;
    } else if (is_live) {
      store_rounded(out + offset, Floats<2>{first, second});
    }
  }
}
#endif

template <typename T, int kRows, typename Weights>
__global__ void __launch_bounds__((kMaxWarps + kFetchers) * kWarpSize, 2)
    experts_product(const __grid_constant__ Weights weights, const __grid_constant__ Product product,
                    const __grid_constant__ Schedule schedule, const __grid_constant__ Routing routing,
                    const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const Ring& ring = weights.ring();
  Stage stage(ring, shared);
  const int warp = own_warp(), consumers = schedule.tiling.columns / kWarpColumns;
  const int pairs_per_row = routing.pairs / product.rows;
  if (warp == consumers) {
    if (const int at = threadIdx.x % kWarpSize; at < ring.stages) {
      // Lanes arrive one by one, which is an order that racecheck can follow.
      barrier_init(stage.filled(at), 1 + kWarpSize);
      barrier_init(stage.drained(at), consumers * kWarpSize);
    }
    publish_barriers();
    weights.prefetch_maps();
  }
  if (!output.is_gated) {
    let_next_kernel_start();
  } else if (routing.router.logits && routing.router.routed < routing.experts) {
    prefetch_expert(product, schedule, routing.router.routed);  // The shared one needs no router.
  }
  const Groups groups =
      find_groups(routing, output.is_gated, reinterpret_cast<int32_t*>(shared + ring.bytes));
  let_next_kernel_start();

  if (warp == consumers) {
    for_own_tiles<kRows>(routing, groups, schedule.tiling, [&](Tile tile) {
      weights.fetch(tile.expert * product.columns + tile.column, tile.rows < kRows, stage);
    });
    return;
  }
  for_own_tiles<kRows>(routing, groups, schedule.tiling, [&](Tile tile) {
    wait_for_previous_kernel();
    if (warp > consumers) return gather<kRows>(product, ring, tile, pairs_per_row, stage);
    consume<T, kRows>(product, weights, output, tile, pairs_per_row, warp, stage);
  });
  if (warp > consumers) wait_for_vectors();
#else
  __trap();
#endif
}

template <typename T, int kRows, typename Weights>
void launch(const Product& product, const PackedTile& tile, const Routing& routing, const Output& output,
            cudaStream_t stream) {
  const int columns = tile.warps * kWarpColumns, across = ceil_div(product.columns, columns);
  const int64_t most_tiles =
      int64_t{across} * std::min(routing.pairs, routing.experts + routing.pairs / kRows);
  const int processors = hopper::processor_count();
  const Weights weights(product, tile, routing.experts * product.columns, ceil_div(most_tiles, processors));
  int bytes = weights.ring().bytes + groups_bytes(routing);
  if (bytes > hopper::kMaxSharedBytes)
    throw std::runtime_error("the experts' tile does not fit in shared memory");
  // Else two gated blocks may land on one processor, and finish late.
  if (output.is_gated) bytes = std::max(bytes, kHalfSharedBytes + 1024);
  const int blocks = std::min<int64_t>(most_tiles, (bytes <= kHalfSharedBytes ? 2 : 1) * processors);
  const int64_t column_bytes = ceil_div(int64_t{product.depth} * tile.bits, kLineBits) * kLineBytes;
  hopper::launch_early(experts_product<T, kRows, Weights>,
                       {blocks, (tile.warps + kFetchers) * kWarpSize, bytes}, stream, weights, product,
                       Schedule{{columns, across}, product.columns * column_bytes}, routing, output);
  check_launch("experts_product");
}

template <typename T>
auto launcher(const PackedTile& tile) {
  if (!tile.scales) return launch<T, 8, DenseWeights>;
  return tile.rows == 8 ? launch<T, 8, PackedWeights> : launch<T, 16, PackedWeights>;
}

}  // namespace

void launch(const Product& product, const PackedTile& tile, const Routing& routing, const Output& output,
            cudaStream_t stream) {
  const bool is_half = product.type == FloatType::kFloat16;
  (is_half ? launcher<__half>(tile) : launcher<__nv_bfloat16>(tile))(product, tile, routing, output, stream);
}

}  // namespace draftline::experts
