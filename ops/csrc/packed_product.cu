// The product with FP8 or INT4 weights. A block takes tile after tile, of up to 128 rows by 128 columns.
#include "packed_ring.cuh"

namespace draftline {
namespace {

// Up to so many rows, a warp's own instructions multiply sooner than a warpgroup's.
constexpr int kWarpMaxRows = 16;

// With so few rows, a narrow tile gives each warp 8 columns, so that all four of a processor's schedulers
// share the unpacking. Each sum's chain of products then sets the pace, and a warpgroup's links are shorter.
// Only the residual's products are deep enough for that to repay the registers.
template <typename Output>
constexpr int kHalvedMaxRows = kIsResidual<Output> ? 32 : kWarpMaxRows;

// Tiles are numbered down the rows first, so that those which share weights run together.
struct Schedule {
  PackedRing packed;
  int row_tiles, tiles;
  int consumers;  // Warps.
  int warp_columns;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

// Calls `visit` with the first row and column of each of the block's tiles.
template <int kRows, typename Visit>
__device__ __forceinline__ void for_own_tiles(const Schedule& schedule, Visit visit) {
#pragma unroll 1
  for (int tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    visit(tile % schedule.row_tiles * kRows, tile / schedule.row_tiles * schedule.packed.columns);
  }
}

template <typename T, int kRows, typename Output>
__device__ __forceinline__ void consume(const Product& product, const Output& output,
                                        const Schedule& schedule, int row, int column, Stage& stage,
                                        int warp) {
  // A warp that only fills up its warpgroup repeats the last one's work, and stores nothing.
  const PackedRing& packed = schedule.packed;
  const int width = kRows > kHalvedMaxRows<Output> ? kWarpColumns : schedule.warp_columns;
  const int own = min(warp * width, packed.columns - width);
  Patch patch{row, column + own, own == warp * width ? width : 0};
  float totals[kRows / 2] = {};
  const auto multiply = [&] {
    if constexpr (kRows <= kHalvedMaxRows<Output>) {
      if (width < kWarpColumns) {
        return with_reader<T, 1>(packed, own, [&](auto reader) {
          if constexpr (kIsResidual<Output>) {
            multiply_in_warpgroup<T, kRows, 2>(packed, reader, stage, totals);
          } else {
            multiply_in_warp<T, kRows>(packed, reader, stage, totals);
          }
        });
      }
    }
    with_reader<T>(packed, own, [&](auto reader) {
      if constexpr (kRows <= kWarpMaxRows) {
        multiply_in_warp<T, kRows>(packed, reader, stage, totals);
      } else {
        multiply_in_warpgroup<T, kRows, 1>(packed, reader, stage, totals);
      }
    });
  };
  if constexpr (kRows <= kThinMaxRows) {
    multiply_and_store<T, kRows, true>(product, output, patch, totals, multiply);
  } else {
    multiply();
#pragma unroll 1
    for (; patch.row < min(row + kRows, product.rows); patch.row += kThinMaxRows) {
      multiply_and_store<T, kThinMaxRows, true>(product, output, patch, totals, [] {});
#pragma unroll  // Registers need constant indices, so the next rows' sums move to the front.
      for (int at = kThinMaxRows / 2; at < kRows / 2; ++at) totals[at - kThinMaxRows / 2] = totals[at];
    }
  }
}
#endif

// With few rows a block leaves room for one of the next product.
template <int kRows, typename Output>
constexpr int kRegisters =
    kIsResidual<Output> ? (kRows == kRowGroup ? 112 : 168) : (kRows <= kWarpMaxRows ? 96 : 168);

template <typename T, int kRows, typename Output>
__global__ void __maxnreg__((kRegisters<kRows, Output>))
    packed_product(const __grid_constant__ PackedMaps maps, const __grid_constant__ CUtensorMap x,
                   const __grid_constant__ Product product, const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  const PackedRing& packed = schedule.packed;
  Stage stage(packed.ring, shared);
  const int warp = own_warp();
  if (warp == schedule.consumers) stage.init_barriers(schedule.consumers);
  __syncthreads();
  if (warp == schedule.consumers) {
    prefetch_map(maps.scales);
    bool is_first = true;
    for_own_tiles<kRows>(schedule, [&](int, int column) {
      fetch_weights(packed, maps, column, schedule.row_tiles == 1, stage, is_first);
      is_first = false;
    });
  } else if (warp > schedule.consumers) {
    prefetch_map(x);
    wait_for_previous_kernel();
    for_own_tiles<kRows>(schedule, [&](int row, int) { fetch_rows(packed, x, row, stage); });
  } else {
    for_own_tiles<kRows>(schedule, [&](int row, int column) {
      consume<T, kRows>(product, output, schedule, row, column, stage, warp);
    });
  }
#else
  __trap();
#endif
}

template <typename T, int kRows = kRowGroup, typename Output>
void launch(const Product& product, const PackedTile& tile, const Output& output, cudaStream_t stream) {
  if constexpr (kRows < 128) {
    if (tile.rows > kRows) return launch<T, 2 * kRows>(product, tile, output, stream);
  }
  // As few blocks as take no extra turn, so that all finish together.
  const int row_tiles = ceil_div(product.rows, kRows);
  const int tiles = row_tiles * ceil_div(product.columns, tile.warps * kWarpColumns);
  const int turns = ceil_div(tiles, hopper::processor_count()), blocks = ceil_div(tiles, turns);
  const PackedRing packed = PackedRing::of(tile, product.depth, turns);
  Schedule schedule{packed, row_tiles, tiles, tile.warps, kWarpColumns};
  if (kRows <= kHalvedMaxRows<Output> && tile.warps <= 2) {
    schedule.consumers = kIsResidual<Output> ? 4 : 2 * tile.warps, schedule.warp_columns /= 2;
  } else if (kRows > kWarpMaxRows) {
    schedule.consumers = ceil_div(tile.warps, 4) * 4;
  }
  const hopper::Grid grid{blocks, (schedule.consumers + kFetchers) * kWarpSize, packed.ring.bytes};
  hopper::launch_early(
      packed_product<T, kRows, Output>, grid, stream, packed.maps(tile, product.weight, product.columns),
      map_of(product.x, product.rows, product.depth, kRows, packed.ring.steps), product, schedule, output);
  check_launch("packed_product");
}

}  // namespace

void launch_product(const Product& product, PackedTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  with_types(product, any_output, [&](auto number, const auto& output) {
    launch<decltype(number)>(product, tile, output, stream);
  });
}

}  // namespace draftline
