// The product with FP8 or INT4 weights. As in the thin kernel, the weights are the tensor cores' first
// operand and one accumulator runs down the whole depth. Each warp unpacks its own weights into registers, a
// step ahead of the tensor cores. A block takes tile after tile, of up to 128 rows by 128 columns.
#include "ring.cuh"
#include "unpacking.cuh"

namespace draftline {
namespace {

constexpr int kMaxThreads = (kPackedMaxWarps + kFetchers) * kWarpSize;

struct PackedMaps {
  CUtensorMap codes, scales, x;
};

// Tiles are numbered down the rows first, so that those which share weights run together.
struct Schedule {
  Ring ring;
  PackedStage layout;
  int bits, group;
  int columns, row_tiles, tiles;
  int consumers;      // Warps, in whole warpgroups.
  int lines, groups;  // From one stage to the next.
  int weight_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

template <bool kIsWeights>
__device__ void fetch(const Product& product, const PackedMaps& maps, const Schedule& schedule, int rows,
                      Stage stage) {
  const Ring& ring = schedule.ring;
  prefetch_map(kIsWeights ? maps.codes : maps.x);
  if (kIsWeights) prefetch_map(maps.scales);
  if (!kIsWeights) wait_for_previous_kernel();
  for (int tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    const int row = tile % schedule.row_tiles * rows, column = tile / schedule.row_tiles * schedule.columns;
#pragma unroll 1
    for (int slice = 0; slice * ring.steps * kDepthStep < product.depth; ++slice, stage.advance()) {
      stage.wait_until_drained();
      if (!is_elected()) continue;
      if (kIsWeights) {
        barrier_arrive_expecting(stage.filled(), schedule.weight_bytes);
        copy_box(stage.first(), maps.codes, column, slice * schedule.lines, stage.filled(),
                 schedule.row_tiles == 1);
        copy_box(stage.first() + schedule.layout.codes_bytes, maps.scales, column / kWarpColumns,
                 slice * schedule.groups, stage.filled());
      } else {
        barrier_arrive_expecting(stage.filled(), ring.stage_bytes - ring.first_bytes);
        copy_box(stage.second(), maps.x, row, slice * ring.steps, stage.filled());
      }
    }
  }
}

// Returns when the step before is done, so that its operand is free.
template <typename T, int kRows>
__device__ __forceinline__ void start_step(const uint32_t (&operand)[4][4], uint64_t x,
                                           float (&totals)[kRows / 2]) {
  warpgroup::begin_batch();
#pragma unroll
  for (int part = 0; part < 4; ++part) warpgroup::multiply_add<T, kRows>(totals, operand[part], x + 2 * part);
  warpgroup::end_batch();
  warpgroup::wait_for_batches<1>();
}

// Past the depth x is zero, and the weights are finite.
template <typename T, int kRows, typename Reader>
__device__ __forceinline__ void multiply(const Product& product, const Schedule& schedule, Reader reader,
                                         Stage& stage, float (&totals)[kRows / 2]) {
  constexpr int kStepPieces = kRows * kLineBytes / kVectorBytes;  // In which a descriptor counts.
  const int stage_turns = schedule.ring.steps / 2;
  const bool is_leader = threadIdx.x % kWarpSize == 0;
  typename Reader::Operand even, odd;
  uint32_t to_release = 0;  // The stage before, which the tensor cores may still be reading.
  warpgroup::pin(totals);
#pragma unroll 1
  for (int left = (product.depth + kTurnDepth - 1) / kTurnDepth; left > 0;
       left -= stage_turns, stage.advance()) {
    const int last = min(stage_turns, left) - 1;
    uint32_t x = stage.second();
    stage.wait_until_filled();
    reader.start(stage.first());
#pragma unroll 1
    for (int turn = 0; turn <= last; ++turn, x += 2 * kStepPieces * kVectorBytes) {
      reader.template unpack<0>(even, stage.first(), min(turn + 1, last));
      start_step<T, kRows>(even, warpgroup::describe(x), totals);
      if (to_release) barrier_arrive(to_release);
      to_release = 0;
      reader.template unpack<1>(odd, stage.first(), min(turn + 1, last));
      start_step<T, kRows>(odd, warpgroup::describe(x) + kStepPieces, totals);
    }
    to_release = is_leader ? stage.drained() : 0;
  }
  warpgroup::wait_for_batches<0>();
  warpgroup::pin(totals);
  if (to_release) barrier_arrive(to_release);
}

template <typename T, int kRows, int kHalves>
__device__ __forceinline__ void multiply_any_format(const Product& product, const Schedule& schedule,
                                                    int column, Stage& stage, float (&totals)[kRows / 2]) {
  const auto with = [&](auto reader) { multiply<T, kRows>(product, schedule, reader, stage, totals); };
  const PackedStage& layout = schedule.layout;
  if (schedule.bits == 8) return with(Unpacker<T, 8, kTurnDepth, kHalves>(layout, column));
  if (schedule.group == 32) return with(Unpacker<T, 4, 32, kHalves>(layout, column));
  with(Unpacker<T, 4, kTurnDepth, kHalves>(layout, column));
}

template <typename T, int kRows, typename Output>
__device__ void consume(const Product& product, const Output& output, const Schedule& schedule, Stage stage,
                        int warp) {
  // With few rows unpacking sets the pace, so few columns are spread over all four warps.
  constexpr bool kMaySpread = kRows <= 16;
  const bool is_spread = kMaySpread && schedule.columns <= 2 * kWarpColumns;
  const int width = is_spread ? kWarpColumns / 2 : kWarpColumns;
  const int own = min(warp * width, schedule.columns - width), columns = own == warp * width ? width : 0;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    Patch patch{tile % schedule.row_tiles * kRows, tile / schedule.row_tiles * schedule.columns + own,
                columns};
    float totals[kRows / 2] = {};
    const auto sum = [&] {
      if constexpr (kMaySpread) {
        if (is_spread) return multiply_any_format<T, kRows, 1>(product, schedule, own, stage, totals);
      }
      multiply_any_format<T, kRows, 2>(product, schedule, own, stage, totals);
    };
    if constexpr (kRows <= kThinMaxRows) {
      multiply_and_store<T, kRows, true>(product, output, patch, totals, sum);
    } else {
      sum();
#pragma unroll 1
      for (const int end = min(patch.row + kRows, product.rows); patch.row < end; patch.row += kThinMaxRows) {
        multiply_and_store<T, kThinMaxRows, true>(product, output, patch, totals, [] {});
#pragma unroll  // Registers need constant indices, so the next rows' sums move to the front.
        for (int at = kThinMaxRows / 2; at < kRows / 2; ++at) totals[at - kThinMaxRows / 2] = totals[at];
      }
    }
  }
}
#endif

template <typename T, int kRows, typename Output>
__global__ void __launch_bounds__(kMaxThreads, 1)
    packed_product(const __grid_constant__ PackedMaps maps, const __grid_constant__ Product product,
                   const __grid_constant__ Schedule schedule, const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  const Stage first(schedule.ring, shared);
  const int warp = own_warp();
  if (warp == schedule.consumers) first.init_barriers(schedule.consumers);
  __syncthreads();
  if (warp == schedule.consumers) return fetch<true>(product, maps, schedule, kRows, first);
  if (warp > schedule.consumers) return fetch<false>(product, maps, schedule, kRows, first);
  consume<T, kRows>(product, output, schedule, first, warp);
#else
  __trap();
#endif
}

Schedule schedule_of(const Product& product, const PackedTile& tile) {
  const int columns = tile.warps * kWarpColumns, line_depth = kLineBits / tile.bits;
  const int lines = std::min<int>(tile.depth / line_depth, ceil_div(product.depth, line_depth));
  const int depth = lines * line_depth, groups = tile.group < product.depth ? depth / tile.group : 0;
  const int group_bytes = columns * (tile.has_zeros ? 4 : 2);
  const PackedStage layout{columns * kLineBytes, lines * columns * kLineBytes, groups ? group_bytes : 0,
                           tile.has_zeros};
  const int bytes = layout.codes_bytes + std::max(groups, 1) * group_bytes;
  const int row_tiles = ceil_div(product.rows, tile.rows),
            tiles = row_tiles * ceil_div(product.columns, columns);
  const int slices = ceil_div(tiles, hopper::processor_count()) * ceil_div(product.depth, depth);
  const Ring ring(Ring::Bytes{bytes}, tile.rows, depth, std::min(tile.stages, slices));
  if (ring.stages < std::min(slices, 2))
    throw std::runtime_error("two stages of the product do not fit in shared memory");
  const int consumers = ceil_div(tile.warps, 4) * 4;
  return {ring, layout, tile.bits, tile.group, columns, row_tiles, tiles, consumers, lines, groups, bytes};
}

// Sees them as [group][warp][its columns' numbers].
CUtensorMap map_of_scales(const Product& product, const PackedTile& tile, int groups) {
  const cuuint32_t numbers = kWarpColumns * (1 + tile.has_zeros), warps = product.columns / kWarpColumns;
  const cuuint64_t sizes[] = {numbers, warps, cuuint64_t(ceil_div(product.depth, tile.group))};
  const cuuint64_t strides[] = {2 * numbers, 2 * cuuint64_t{numbers} * warps};
  const cuuint32_t box[] = {numbers, cuuint32_t(tile.warps), cuuint32_t(std::max(groups, 1))};
  return swizzled_map(tile.scales, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_SWIZZLE_NONE);
}

template <typename T, int kRows = kRowGroup, typename Output>
void launch(const Product& product, const PackedTile& tile, const Output& output, cudaStream_t stream) {
  if constexpr (kRows < 128) {
    if (tile.rows > kRows) return launch<T, 2 * kRows>(product, tile, output, stream);
  }
  const Schedule schedule = schedule_of(product, tile);
  const int code_lines = ceil_div(product.depth, kLineBits / tile.bits);
  const PackedMaps maps{
      map_of(product.weight, product.columns, code_lines * kDepthStep, schedule.columns, schedule.lines),
      map_of_scales(product, tile, schedule.groups),
      map_of(product.x, product.rows, product.depth, kRows, schedule.ring.steps)};
  // As few blocks as take no extra turn, so that all finish together.
  const int blocks = ceil_div(schedule.tiles, ceil_div(schedule.tiles, hopper::processor_count()));
  const hopper::Grid grid{blocks, (schedule.consumers + kFetchers) * kWarpSize, schedule.ring.bytes};
  hopper::launch_early(packed_product<T, kRows, Output>, grid, stream, maps, product, schedule, output);
  check_launch("packed_product");
}

}  // namespace

void launch_product(const Product& product, PackedTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  std::visit(
      [&](const auto& output) {
        if (product.type == FloatType::kFloat16) return launch<__half>(product, tile, output, stream);
        launch<__nv_bfloat16>(product, tile, output, stream);
      },
      any_output);
}

}  // namespace draftline
