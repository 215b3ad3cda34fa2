// The product for more rows than the thin kernel takes. A block stays on its processor and takes tile after
// tile: two warps fill a ring of shared memory, on into the next tile while the last is stored, and up to
// three warpgroups each take 64 rows down the whole depth in one accumulator.
//
// A sum may not be split, so only the tile's shape can spread a product evenly over the processors, and it is
// chosen at run time. Since L2 cannot feed all blocks singly, they may work in pairs that share an operand.
#include "ring.cuh"
#include "wide_epilogue.cuh"

namespace draftline {
namespace {

constexpr int kBandRows = 2048;
constexpr int kLoadLead = 768;  // From the epilogue's first loads to their use, in steps times columns.

// A block with room for two consumers, or with fewer registers for each, three.
template <int kConsumers>
struct Block {
  static constexpr int kThreads = (kConsumers + 1) * warpgroup::kThreads;
  static constexpr int kFetcherRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  static constexpr int kMinColumns = kConsumers == 2 ? warpgroup::kColumnStep : kTallMinColumns;
  static constexpr int kMaxColumns = kConsumers == 2 ? warpgroup::kMaxColumns : kTallMaxColumns;
};

// x is the ring's first operand. A cluster is a pair or a lone block, and takes a group of tiles at a time.
// Groups are numbered down a band of rows first, so that those which run together share their weights and
// the band's x stays in L2.
struct Schedule {
  WideTile tile;
  Ring ring;
  int consumers, cluster_size;
  int row_groups, column_groups, band;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

// Calls `visit` with the first row and column of each of the block's tiles.
template <typename Visit>
__device__ void for_own_tiles(const Schedule& schedule, Visit visit) {
  const WideTile& tile = schedule.tile;
  const int rank = blockIdx.x % schedule.cluster_size, in_band = schedule.band * schedule.column_groups;
  for (int group = blockIdx.x / schedule.cluster_size; group < schedule.row_groups * schedule.column_groups;
       group += gridDim.x / schedule.cluster_size) {
    const int top = group / in_band * schedule.band, height = min(schedule.band, schedule.row_groups - top);
    visit(((top + group % in_band % height) * tile.down + rank % tile.down) * tile.rows,
          (group % in_band / height * tile.across + rank / tile.down) * tile.columns);
  }
}

// The blocks of a pair take turns to fetch the operand that they share, for both.
__device__ void fetch(const Product& product, const Maps& maps, const Schedule& schedule, Stage stage,
                      bool is_x) {
  const Ring& ring = schedule.ring;
  const CUtensorMap& map = is_x ? maps.x : maps.weight;
  const int offset = is_x ? 0 : ring.first_bytes;
  const int bytes = is_x ? ring.first_bytes : ring.stage_bytes - ring.first_bytes;
  const bool is_shared = (is_x ? schedule.tile.across : schedule.tile.down) == 2;
  const bool is_read_once = !is_x && schedule.row_groups == 1;
  bool has_turn = !is_shared || blockIdx.x % 2 == 0;
  prefetch_map(map);
  if (is_x) wait_for_previous_kernel();
  for_own_tiles(schedule, [&](int row, int column) {
    const int first = is_x ? row : column;
#pragma unroll 1
    for (int step = 0; step * kDepthStep < product.depth; step += ring.steps, stage.advance()) {
      stage.wait_until_drained();
      if (is_elected()) {
        barrier_arrive_expecting(stage.filled(), bytes);
        const uint32_t lines = stage.first() + offset;
        if (has_turn) copy_box(lines, map, first, step, stage.filled(), is_read_once, is_shared);
      }
      has_turn ^= is_shared;
    }
  });
}

// Adds `steps` more of the depth. Each width is another instruction, so this finds the loop for the tile's.
template <typename T, int kLeast, int kMost>
__device__ __forceinline__ void multiply(const Schedule& schedule, int consumer, int steps, Stage& stage,
                                         warpgroup::Totals& totals) {
  if constexpr (kLeast < kMost) {
    constexpr int kMiddle = (kLeast + kMost) / 2 / warpgroup::kColumnStep * warpgroup::kColumnStep;
    if (schedule.tile.columns <= kMiddle)
      return multiply<T, kLeast, kMiddle>(schedule, consumer, steps, stage, totals);
    multiply<T, kMiddle + warpgroup::kColumnStep, kMost>(schedule, consumer, steps, stage, totals);
  } else {
    const int block = threadIdx.x % kWarpSize;
    warpgroup::pin(totals);
#pragma unroll 1
    for (int left = steps; left > 0; left -= schedule.ring.steps, stage.advance()) {
      stage.multiply<T, kLeast>(consumer * warpgroup::kRows, min(schedule.ring.steps, left), totals);
      warpgroup::wait_for_batches<0>();  // Meanwhile the other consumer has the tensor cores.
      if (block < schedule.cluster_size) barrier_arrive_in_block(stage.drained(), block);
    }
    warpgroup::pin(totals);
  }
}

template <typename T, typename B, bool kAdds, typename Output>
__device__ void consume(const Product& product, const Output& output, const Schedule& schedule, Stage stage,
                        int warp) {
  // A warpgroup without rows goes straight to the epilogue and stores nothing, which fetches that code early.
  const int steps = warp / 4 < schedule.consumers ? product.depth / kDepthStep : 0;
  const int early_steps =
      max(steps - kLoadLead / schedule.tile.columns, 0) / schedule.ring.steps * schedule.ring.steps;
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_own_tiles(schedule, [&](int row, int column) {
    const Strip strip{row + warp * kWarpRows, min(row + schedule.tile.rows, product.rows), column,
                      min(column + schedule.tile.columns, product.columns)};
    WideEpilogue<T, B::kMaxColumns, kAdds, Output> epilogue(product, output, strip);
    warpgroup::Totals totals = {};
    if constexpr (kIsGatedOutput<Output> || std::is_same_v<Output, PlainOutput>) {
      multiply<T, B::kMinColumns, B::kMaxColumns>(schedule, warp / 4, steps, stage, totals);
    } else {
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part) epilogue.load_ahead();
        multiply<T, B::kMinColumns, B::kMaxColumns>(schedule, warp / 4,
                                                    part ? steps - early_steps : early_steps, stage, totals);
      }
    }
    epilogue.finish(totals);
  });
}
#endif

template <typename T, typename B, bool kAdds, typename Output>
__global__ void __launch_bounds__(B::kThreads, 1)
    wide_product(const __grid_constant__ Maps maps, const __grid_constant__ Product product,
                 const __grid_constant__ Output output, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const Stage first(schedule.ring, shared);
  const int warp = own_warp();
  if (warp == 0) first.init_barriers(4 * schedule.consumers * schedule.cluster_size);
  sync_cluster();
  // No block of a cluster may end while another can still signal it.
  if (warp < 4) {
    warpgroup::shrink_registers_to<B::kFetcherRegisters>();
    if (warp < kFetchers) fetch(product, maps, schedule, first, warp == 1);
    sync_cluster();
  } else {
    warpgroup::grow_registers_to<B::kConsumerRegisters>();
    consume<T, B, kAdds>(product, output, schedule, first, warp - 4);
    sync_cluster();
  }
#else
  __trap();
#endif
}

template <typename T, typename B, typename Output>
void launch(const Product& product, WideTile tile, const Output& output, cudaStream_t stream) {
  const Ring ring(tile.rows, tile.columns, std::min(tile.depth, product.depth), kMaxStages);
  Schedule schedule{tile, ring, int(ceil_div(tile.rows, warpgroup::kRows)), tile.down * tile.across};
  schedule.row_groups = ceil_div(product.rows, tile.down * tile.rows);
  schedule.column_groups = ceil_div(product.columns, tile.across * tile.columns);
  schedule.band = ceil_div(schedule.row_groups, ceil_div(product.rows, kBandRows));

  const int clusters = std::min(schedule.row_groups * schedule.column_groups,
                                hopper::processor_count() / schedule.cluster_size);
  const hopper::Grid grid{clusters * schedule.cluster_size, B::kThreads, ring.bytes, schedule.cluster_size};
  const Maps maps{map_of(product.weight, product.columns, product.depth, tile.columns, ring.steps),
                  map_of(product.x, product.rows, product.depth, tile.rows, ring.steps)};
  const auto kernel = product.addend ? wide_product<T, B, true, Output> : wide_product<T, B, false, Output>;
  hopper::launch_early(kernel, grid, stream, maps, product, output, schedule);
  check_launch("wide_product");
}

}  // namespace

void launch_product(const Product& product, WideTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  with_types(product, any_output, [&](auto number, const auto& output) {
    if (tile.rows > kWideMaxRows) return launch<decltype(number), Block<3>>(product, tile, output, stream);
    launch<decltype(number), Block<2>>(product, tile, output, stream);
  });
}

}  // namespace draftline
