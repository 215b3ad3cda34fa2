// The products with FP8 or INT4 experts that have few rows each. It is the twin, bit for bit, of the kernel
// in draftline/kernels/gpu/experts.py. Only the device knows which experts were chosen, so each warp finds
// its block's tiles for itself.
#include "packed_ring.cuh"

namespace draftline {
namespace {

// Tiles are numbered along an expert's columns first.
struct Schedule {
  PackedRing packed;
  int column_tiles;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

struct Tile {
  int expert, column;
  const int32_t* pairs;
  int rows;
};

// Calls `visit` with each of the block's tiles. A lane counts the row tiles of a run of experts.
template <int kRows, typename Visit>
__device__ __forceinline__ void for_own_tiles(const Routing& routing, const Schedule& schedule, Visit visit) {
  const int lane = threadIdx.x % kWarpSize, share = (routing.experts + kWarpSize - 1) / kWarpSize;
  const auto size_of = [&](int expert) { return expert < routing.experts ? routing.sizes[expert] : 0; };
  const auto tiles_in = [](unsigned size) { return int((size + kRows - 1) / kRows); };
  int own = 0;
#pragma unroll 1
  for (int first = 0; first < share; first += 16) {
#pragma unroll  // So that the loads wait together.
    for (int at = first; at < first + 16; ++at) own += at < share ? tiles_in(size_of(lane * share + at)) : 0;
  }
  int end = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    end += lane >= distance ? before : 0;
  }
  const int tiles = __shfl_sync(kAllLanes, end, kWarpSize - 1) * schedule.column_tiles;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int row_tile = tile / schedule.column_tiles;
    const int owner = __popc(__ballot_sync(kAllLanes, end <= row_tile));
    int expert = owner * share, left = row_tile - __shfl_sync(kAllLanes, end - own, owner), size;
    while (left >= tiles_in(size = routing.sizes[expert])) left -= tiles_in(size), ++expert;
    visit(Tile{expert, tile % schedule.column_tiles * schedule.packed.columns,
               routing.members + int64_t{expert} * routing.tokens + left * kRows,
               min(size - left * kRows, kRows)});
  }
}

// Gathers a tile's rows as the copy engine would lay them out. Other rows go into sums that nobody stores.
template <int kRows>
__device__ void fetch_x(const Product& product, const PackedRing& packed, int own_row, int rows,
                        Stage& stage) {
  constexpr int kPieces = kLineBytes / kVectorBytes;
  const int lane = threadIdx.x % kWarpSize, steps = product.depth / kDepthStep;
  for_each_slice(packed, stage, [&](int slice) {
    const int first = slice * packed.ring.steps, count = min(packed.ring.steps, (steps - first + 1) / 2 * 2);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int64_t source = __shfl_sync(kAllLanes, own_row, row);
      const char* lines = static_cast<const char*>(product.x) + source * steps * kLineBytes;
      const uint32_t place = stage.second() + row * kLineBytes + (lane % kPieces ^ row % 8) * kVectorBytes;
      for (int step = lane / kPieces; step < count; step += kWarpSize / kPieces) {
        copy_vector_if(first + step < steps, place + step * kRows * kLineBytes,
                       lines + min(first + step, steps - 1) * kLineBytes + lane % kPieces * kVectorBytes);
      }
    }
    barrier_expect_vectors(stage.filled());
    __syncwarp();
    if (lane == 0) barrier_arrive(stage.filled());
  });
}

// A thread's sums are of two columns eight apart, in two rows of each group of eight.
template <typename T, int kRows>
__device__ __forceinline__ void consume(const Product& product, const ExpertsOutput& output,
                                        const PackedRing& packed, Tile tile, int pairs_per_row, Stage& stage,
                                        int warp) {
  constexpr int kCells = 2 * kRows / kRowGroup;
  const int lane = threadIdx.x % kWarpSize, column = tile.column + warp * kWarpColumns + lane / 4;
  const auto row_of = [&](int cell) { return cell / 2 * kRowGroup + lane % 4 * 2 + cell % 2; };
  int pairs[kCells];
  int64_t squares[kCells];
  for (int cell = 0; cell < kCells; ++cell) pairs[cell] = tile.pairs[min(row_of(cell), tile.rows - 1)];
  for (int cell = 0; cell < kCells; ++cell) {
    squares[cell] = product.squares ? product.squares[pairs[cell] / pairs_per_row] : 0;
  }
  const float gain = output.gains ? output.gains[tile.expert] : 1.0f;

  float totals[kRows / 2] = {};
  with_reader<T>(packed, warp * kWarpColumns,
                 [&](auto reader) { multiply_in_warp<T, kRows>(packed, reader, stage, totals); });

  for (int cell = 0; cell < kCells; ++cell) {
    const float scale = output.is_gated ? row_scale(product, squares[cell]) : gain;
    const float low = __fmul_rn(totals[cell / 2 * 4 + cell % 2], scale);
    const float high = __fmul_rn(totals[cell / 2 * 4 + cell % 2 + 2], scale);
    const bool is_live = row_of(cell) < tile.rows && column < product.columns;
    const int64_t offset = int64_t{pairs[cell]} * product.columns + column;
    T* const out = static_cast<T*>(output.out);
    if (output.is_gated) {
      const bool is_odd = lane / 4 % 2;  // One exchange brings a gate and its up together.
      const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
      const float gate = is_odd ? other : low, up = is_odd ? high : other;
      const float feature = output.is_gelu ? activated<T, true>(gate, up) : activated<T, false>(gate, up);
      if (is_live) out[(offset + (is_odd ? 7 : 0)) / 2] = rounded_pair<T>(feature, 0).x;
    } else if (is_live) {
      const auto both = rounded_pair<T>(clamped<T>(low), clamped<T>(high));
      out[offset] = both.x, out[offset + 8] = both.y;
    }
  }
}
#endif

template <typename T, int kRows>
__global__ void __launch_bounds__(kPackedMaxThreads, 2)
    packed_experts(const __grid_constant__ PackedMaps maps, const __grid_constant__ Product product,
                   const __grid_constant__ Schedule schedule, const __grid_constant__ Routing routing,
                   const __grid_constant__ ExpertsOutput output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const PackedRing& packed = schedule.packed;
  Stage stage(packed.ring, shared);
  const int warp = own_warp(), consumers = packed.columns / kWarpColumns;
  const int pairs_per_row = routing.pairs / product.rows;
  if (warp == consumers) stage.init_barriers(consumers), prefetch_map(maps.codes), prefetch_map(maps.scales);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_own_tiles<kRows>(routing, schedule, [&](Tile tile) {
    if (warp == consumers) {
      fetch_weights(packed, maps, tile.expert * product.columns + tile.column, tile.rows < kRows, stage);
    } else if (warp > consumers) {
      const int own_pair = tile.pairs[min(int(threadIdx.x % kWarpSize), tile.rows - 1)];
      fetch_x<kRows>(product, packed, own_pair / pairs_per_row, tile.rows, stage);
    } else {
      consume<T, kRows>(product, output, packed, tile, pairs_per_row, stage, warp);
    }
  });
  if (warp > consumers) wait_for_vectors();
#else
  __trap();
#endif
}

template <typename T>
void launch(const Product& product, const PackedTile& tile, const Routing& routing,
            const ExpertsOutput& output, cudaStream_t stream) {
  const int column_tiles = ceil_div(product.columns, tile.warps * kWarpColumns);
  const int64_t most_tiles =
      int64_t{column_tiles} * std::min(routing.pairs, routing.experts + routing.pairs / tile.rows);
  const PackedRing packed =
      PackedRing::of(tile, product.depth, ceil_div(most_tiles, hopper::processor_count()));
  const int together = packed.ring.bytes <= hopper::kMaxSharedBytes / 2 - 1024 ? 2 : 1;
  const int blocks = std::min<int64_t>(most_tiles, together * hopper::processor_count());
  const hopper::Grid grid{blocks, (tile.warps + kFetchers) * kWarpSize, packed.ring.bytes};
  hopper::launch_early(tile.rows == 8 ? packed_experts<T, 8> : packed_experts<T, 16>, grid, stream,
                       packed.maps(tile, product.weight, routing.experts * product.columns), product,
                       Schedule{packed, column_tiles}, routing, output);
  check_launch("packed_experts");
}

}  // namespace

void launch_experts(const Product& product, PackedTile tile, const Routing& routing,
                    const ExpertsOutput& output, cudaStream_t stream) {
  if (product.type == FloatType::kFloat16) return launch<__half>(product, tile, routing, output, stream);
  launch<__nv_bfloat16>(product, tile, routing, output, stream);
}

}  // namespace draftline
