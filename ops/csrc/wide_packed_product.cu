// The product with FP8 or INT4 weights for many rows, in tiles of 256 columns: L2 cannot feed smaller ones.
// The weights are the tensor cores' first operand, and each of two warpgroups unpacks two at a time.
#include "packed_ring.cuh"
#include "wide_packed_epilogue.cuh"

namespace draftline {
namespace {

constexpr int kBandRows = 2560;
constexpr int kConsumers = 8;  // Warps.
constexpr int kThreads = kConsumers * kWarpSize + warpgroup::kThreads;

// Tiles are numbered down a band of rows first, so that those which run together share their weights and the
// band's x stays in L2.
struct Schedule {
  PackedRing packed;
  int tile_rows, row_tiles, column_tiles, band;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

// Calls `visit` with the first row and column of each of the block's tiles.
template <typename Visit>
__device__ __forceinline__ void for_own_tiles(const Schedule& schedule, Visit visit) {
  const int in_band = schedule.band * schedule.column_tiles;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < schedule.row_tiles * schedule.column_tiles; tile += gridDim.x) {
    const int top = tile / in_band * schedule.band, height = min(schedule.band, schedule.row_tiles - top);
    visit((top + tile % in_band % height) * schedule.tile_rows,
          tile % in_band / height * schedule.packed.columns);
  }
}

// A part is unpacked while the tensor cores have the one before it.
template <typename T, int kRows, int kBits>
__device__ __forceinline__ void multiply(const PackedRing& packed, int warp, Stage& stage,
                                         Quads<kRows>& totals) {
  constexpr int kStepBytes = kRows * kLineBytes;
  const auto reader_of = [&](int operand) {
    return Unpacker<T, kBits, kTurnDepth, 2>(packed.layout, [&](int half, int line) {
      return warp * kQuadColumns + quad_column(2 * operand + half, line);
    });
  };
  decltype(reader_of(0)) readers[] = {reader_of(0), reader_of(1)};
  uint32_t to_release = 0;  // The stage before, which the tensor cores may still be reading.
  for (auto& sums : totals) warpgroup::pin(sums);
  for_each_stage(packed, stage, [&](int turns) {
    uint32_t lines = stage.second();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, lines += 2 * kStepBytes) {
#pragma unroll
      for (int part = 0; part < kTurnParts; ++part) {
        uint32_t weights[2][4];
        for (int at = 0; at < 2; ++at) readers[at].load_and_unpack(part, weights[at], stage.first(), turn);
        for (auto& operand : weights) warpgroup::pin(operand);
        const uint64_t x = warpgroup::describe(lines) + part / 4 * kStepBytes / kVectorBytes + part % 4 * 2;
        warpgroup::begin_batch();
        for (int at = 0; at < 2; ++at) warpgroup::multiply_add<T, kRows>(totals[at], weights[at], x);
        warpgroup::end_batch();
        warpgroup::wait_for_batches<1>();
        if (part == 1 && to_release) barrier_arrive(to_release);
      }
      to_release = 0;
    }
    to_release = threadIdx.x % kWarpSize == 0 ? stage.drained() : 0;
  });
  warpgroup::wait_for_batches<0>();
  for (auto& sums : totals) warpgroup::pin(sums);
  if (to_release) barrier_arrive(to_release);
}
#endif

template <typename T, int kRows, typename Output>
__global__ void __launch_bounds__(kThreads, 1)
    wide_packed_product(const __grid_constant__ PackedMaps maps, const __grid_constant__ CUtensorMap x,
                        const __grid_constant__ Product product, const __grid_constant__ Schedule schedule,
                        const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const PackedRing& packed = schedule.packed;
  Stage stage(packed.ring, shared);
  const int warp = own_warp();
  if (warp == 0) stage.init_barriers(kConsumers);
  __syncthreads();
  if (warp < 4) {
    warpgroup::shrink_registers_to<24>();
    if (warp == 0) {
      for_own_tiles(schedule, [&](int, int column) {
        fetch_weights(packed, maps, column, schedule.row_tiles == 1, stage);
      });
    } else if (warp == 1) {
      prefetch_map(x);
      wait_for_previous_kernel();
      for_own_tiles(schedule, [&](int row, int) { fetch_rows(packed, x, row, stage); });
    }
  } else {
    warpgroup::grow_registers_to<240>();
    wait_for_previous_kernel();
    let_next_kernel_start();
    for_own_tiles(schedule, [&](int row, int column) {
      QuadEpilogue<T, kRows, Output> epilogue(product, output, row, min(row + kRows, product.rows),
                                              column + (warp - 4) * kQuadColumns);
      Quads<kRows> totals = {};
      if (packed.bits == 8) {
        multiply<T, kRows, 8>(packed, warp - 4, stage, totals);
      } else {
        multiply<T, kRows, 4>(packed, warp - 4, stage, totals);
      }
      epilogue.finish(totals);
    });
  }
#else
  __trap();
#endif
}

template <typename T, int kRows = kWidePackedMinRows, typename Output>
void launch(const Product& product, const PackedTile& tile, const Output& output, cudaStream_t stream) {
  if constexpr (kRows < kWidePackedMaxRows) {
    if (tile.rows > kRows) return launch<T, kRows + 16>(product, tile, output, stream);
  }
  const int row_tiles = ceil_div(product.rows, tile.rows);
  const int column_tiles = ceil_div(product.columns, kConsumers * kQuadColumns);
  const int tiles = row_tiles * column_tiles, blocks = std::min(tiles, hopper::processor_count());
  const PackedRing packed = PackedRing::of(tile, product.depth, ceil_div(tiles, blocks));
  const Schedule schedule{packed, tile.rows, row_tiles, column_tiles,
                          int(ceil_div(row_tiles, ceil_div(product.rows, kBandRows)))};
  hopper::launch_early(wide_packed_product<T, kRows, Output>, {blocks, kThreads, packed.ring.bytes}, stream,
                       packed.maps(tile, product.weight, product.columns),
                       map_of(product.x, product.rows, product.depth, tile.rows, packed.ring.steps), product,
                       schedule, output);
  check_launch("wide_packed_product");
}

}  // namespace

void launch_product(const Product& product, WidePackedTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  with_types(product, any_output, [&](auto number, const auto& output) {
    launch<decltype(number)>(product, tile, output, stream);
  });
}

}  // namespace draftline
