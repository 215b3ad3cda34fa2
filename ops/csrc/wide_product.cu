// The product for more rows than the thin kernel takes. A block stays on its processor and takes tile after
// tile: two warps fill a ring of shared memory, on into the next tile while the last is stored, and one or
// two warpgroups each take 64 rows down the whole depth in one accumulator.
//
// A sum may not be split, so only the tile's shape can spread a product evenly over the processors, and it is
// chosen at run time. L2 cannot feed all blocks singly: those of a cluster take turns to fetch what they share.
#include "ring.cuh"
#include "wide_epilogue.cuh"

namespace draftline {
namespace {

constexpr int kMaxConsumers = 2;
constexpr int kThreads = (kMaxConsumers + 1) * warpgroup::kThreads;

// Which tiles a cluster takes. They are numbered down a band of rows first, so that those which run together
// share their weights and the band's x stays in L2.
struct Schedule {
  WideTile tile;
  Ring ring;
  int consumers, cluster_size;
  int row_groups, column_groups, band;  // In clusters' worth of tiles.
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

// The blocks of a cluster that need the same part of an operand take turns to fetch it for all.
__device__ void fetch(const Product& product, const Maps& maps, const Schedule& schedule, Stage stage, bool is_x) {
  const Ring& ring = schedule.ring;
  const CUtensorMap& map = is_x ? maps.x : maps.weight;
  const int sharers = is_x ? schedule.tile.across : schedule.tile.down, stride = is_x ? schedule.tile.down : 1;
  const int rank = blockIdx.x % schedule.cluster_size, offset = is_x ? 0 : ring.first_bytes;
  const int bytes = is_x ? ring.first_bytes : ring.stage_bytes - ring.first_bytes;
  const uint64_t policy = cache_policy(Eviction(is_x ? product.knobs.x_policy : product.knobs.weight_policy));
  const uint64_t shared_policy = policy ? policy : cache_policy(Eviction::kNormal);  // KNOB
  int turn = rank / stride % sharers;
  uint16_t blocks = 0;
#pragma unroll 1
  for (int sharer = 0; sharer < sharers; ++sharer) blocks |= 1 << rank + (sharer - turn) * stride;
  prefetch_map(map);
  if (is_x) wait_for_previous_kernel();
  for_own_tiles(schedule, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step * kDepthStep < product.depth; step += ring.steps, stage.advance()) {
      stage.wait_until_drained();
      if (is_elected()) {
        barrier_arrive_expecting(stage.filled(), bytes);
        if (sharers == 1) {
          copy_box(stage.first() + offset, map, is_x ? row : column, step, stage.filled(), policy);
        } else if (turn == 0) {
          copy_box_to_blocks(blocks, stage.first() + offset, map, is_x ? row : column, step, stage.filled(), shared_policy);
        }
      }
      turn = (turn ? turn : sharers) - 1;
    }
  });
}

// Adds `steps` more of the depth. Each width is another instruction, so this finds the loop for the tile's.
template <typename T, int kLeast = warpgroup::kColumnStep, int kMost = warpgroup::kMaxColumns>
__device__ __forceinline__ void multiply(const Product& product, const Schedule& schedule, int consumer, int steps, Stage& stage,
                                         warpgroup::Totals& totals) {
  if constexpr (kLeast < kMost) {
    constexpr int kMiddle = (kLeast + kMost - warpgroup::kColumnStep) / 2;
    if (schedule.tile.columns <= kMiddle) return multiply<T, kLeast, kMiddle>(product, schedule, consumer, steps, stage, totals);
    multiply<T, kMiddle + warpgroup::kColumnStep, kMost>(product, schedule, consumer, steps, stage, totals);
  } else {
    const auto release = [&, block = threadIdx.x % kWarpSize](uint32_t barrier) {
      if (block < schedule.cluster_size) barrier_arrive_in_block(barrier, block);
    };
    uint32_t previous = 0;
    warpgroup::pin(totals);
#pragma unroll 1
    for (int left = steps; left > 0; left -= schedule.ring.steps, stage.advance()) {
      stage.multiply<T, kLeast>(consumer * warpgroup::kRows, min(schedule.ring.steps, left), totals);
      if (product.knobs.lazy) {
        warpgroup::wait_for_batches<1>();
        if (previous) release(previous);
        previous = stage.drained();
        continue;
      }
      warpgroup::wait_for_batches<0>();
      release(stage.drained());
    }
    warpgroup::wait_for_batches<0>();
    if (previous) release(previous);
    warpgroup::pin(totals);
  }
}

template <typename T, typename Output>
__device__ void consume(const Product& product, const Output& output, const Schedule& schedule, Stage stage, int warp) {
  const int steps = product.depth / kDepthStep;
  const int early_steps = max(steps - product.knobs.residual_lead, 0) / schedule.ring.steps * schedule.ring.steps;
  stamp(product, 2, threadIdx.x == 128);  // KNOB
  wait_for_previous_kernel();
  let_next_kernel_start();
  stamp(product, 3, threadIdx.x == 128);  // KNOB
  for_own_tiles(schedule, [&](int row, int column) {
    const Strip strip{row + warp * kWarpRows, min(row + schedule.tile.rows, product.rows), column,
                      min(column + schedule.tile.columns, product.columns)};
    WideEpilogue<T, Output> epilogue(product, output, strip);
    warpgroup::Totals totals = {};
    stamp(product, 4, threadIdx.x == 128);  // KNOB
    if constexpr (std::is_same_v<Output, GatedOutput> || std::is_same_v<Output, PlainOutput>) {
      multiply<T>(product, schedule, warp / 4, steps, stage, totals);
    } else {
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part) epilogue.load_ahead();
        multiply<T>(product, schedule, warp / 4, part ? steps - early_steps : early_steps, stage, totals);
      }
    }
    stamp(product, 5, threadIdx.x == 128);  // KNOB
    epilogue.finish(totals);
  });
  stamp(product, 6, threadIdx.x == 128); stamp(product, 7, threadIdx.x == 128);  // KNOB
}
#endif

template <typename T, typename Output>
__global__ void __launch_bounds__(kThreads, 1)
    wide_product(const __grid_constant__ Maps maps, const __grid_constant__ Product product,
                 const __grid_constant__ Output output, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  stamp(product, 0, threadIdx.x == 128); stamp(product, 1, threadIdx.x == 128);  // KNOB
  const Stage first(schedule.ring, shared);
  const int warp = own_warp();
  if (warp == 0) first.init_barriers(4 * schedule.consumers * schedule.cluster_size);
  sync_cluster();
  // No block of a cluster may end while another can still signal it.
  if (warp < 4) {
    warpgroup::shrink_registers_to<40>();
    if (warp < kFetchers) fetch(product, maps, schedule, first, warp == 1);
    sync_cluster();
  } else {
    warpgroup::grow_registers_to<232>();
    if (warp / 4 <= schedule.consumers) consume<T>(product, output, schedule, first, warp - 4);
    sync_cluster();
  }
#else
  __trap();
#endif
}

template <typename T, typename Output>
void launch(const Product& product, WideTile tile, const Output& output, cudaStream_t stream) {
  const Ring ring(tile.rows, tile.columns, std::min(tile.depth, product.depth), kMaxStages);
  Schedule schedule{tile, ring, int(ceil_div(tile.rows, warpgroup::kRows)), tile.down * tile.across};
  schedule.row_groups = ceil_div(product.rows, tile.down * tile.rows);
  schedule.column_groups = ceil_div(product.columns, tile.across * tile.columns);
  schedule.band = ceil_div(schedule.row_groups, ceil_div(product.rows, product.knobs.band));

  const auto kernel = wide_product<T, Output>;
  hopper::Grid grid{schedule.cluster_size, kThreads, ring.bytes, schedule.cluster_size};
  grid.blocks *= std::min(schedule.row_groups * schedule.column_groups, hopper::resident_clusters(kernel, grid));
  const Maps maps{map_of(product.weight, product.columns, product.depth, tile.columns, ring.steps, product.knobs.promotion),
                  map_of(product.x, product.rows, product.depth, tile.rows, ring.steps, product.knobs.promotion)};
  hopper::launch_early(kernel, grid, stream, maps, product, output, schedule);
  check_launch("wide_product");
}

}  // namespace

void launch_product(const Product& product, WideTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  std::visit(
      [&](const auto& output) {
#ifndef QUICK  // KNOB
        if (product.type == FloatType::kFloat16) return launch<__half>(product, tile, output, stream);
#endif  // KNOB
        launch<__nv_bfloat16>(product, tile, output, stream);
      },
      any_output);
}

}  // namespace draftline
