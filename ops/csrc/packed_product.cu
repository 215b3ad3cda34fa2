// The product with FP8 or INT4 weights. A block takes tile after tile, of up to 128 rows by 128 columns.
#include "packed_ring.cuh"

struct Knobs {
  int64_t batch, halves, vectors, lead, crowd, least_shared, trace, next, rows, stride, bytes, scales, scale_bytes, by_lines;
};
extern "C" {
__attribute__((visibility("default"))) Knobs draftline_knobs{};
}

namespace draftline {
namespace {

template <int kRows>
constexpr bool kUsesWarpgroups = kRows > 16;

// Tiles are numbered down the rows first, so that those which share weights run together.
struct Schedule {
  PackedRing packed;
  int row_tiles, tiles;
  int consumers;  // Warps.
  int warp_columns;
  Knobs knobs;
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

__device__ void mark(const Schedule& schedule, int at) {
  if (!schedule.knobs.trace || threadIdx.x) return;
  int64_t now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  reinterpret_cast<int64_t*>(schedule.knobs.trace)[blockIdx.x * 8 + at] = now;
}

__device__ void fetch_by_vectors(const Product& product, const PackedRing& packed, int tile_rows, Stage& stage) {
  const int lane = threadIdx.x % kWarpSize, steps = product.depth / kDepthStep;
  for_each_slice(packed, stage, [&](int slice) {
    const int first = slice * packed.ring.steps, count = min(packed.ring.steps, (steps - first + 1) / 2 * 2);
#pragma unroll 1
    for (int row = 0; row < product.rows; ++row) {
      const char* lines = static_cast<const char*>(product.x) + row * steps * kLineBytes;
      const uint32_t place = stage.second() + row * kLineBytes + (lane % 8 ^ row % 8) * kVectorBytes;
      for (int step = lane / 8; step < count; step += 4) {
        copy_vector_if(first + step < steps, place + step * tile_rows * kLineBytes,
                       lines + min(first + step, steps - 1) * kLineBytes + lane % 8 * kVectorBytes);
      }
    }
    barrier_expect_vectors(stage.filled());
    __syncwarp();
    if (lane == 0) barrier_arrive(stage.filled());
  });
}

__device__ void prefetch_next(const Knobs& k) {
  const int lane = threadIdx.x % kWarpSize;
  const auto bulk = [](int64_t address, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
  };
  for (int at = (blockIdx.x + lane * gridDim.x) * 1024; at < k.scale_bytes; at += gridDim.x * 32 * 1024) bulk(k.scales + at, 1024);
  if (k.by_lines) {
    for (int row = blockIdx.x * 4 + lane / 8; row < k.rows; row += gridDim.x * 4) {
      for (int at = lane % 8 * 128; at < k.bytes; at += 1024) prefetch_line(reinterpret_cast<char*>(k.next + row * k.stride + at));
    }
  } else {
    for (int row = blockIdx.x * 32 + lane; row < k.rows; row += gridDim.x * 32) bulk(k.next + row * k.stride, k.bytes);
  }
}

template <typename T, int kRows, int kBatch, typename Output>
__device__ __forceinline__ void consume(const Product& product, const Output& output,
                                        const Schedule& schedule, int row, int column, Stage& stage,
                                        int warp) {
  // A warp that only fills up its warpgroup repeats the last one's work, and stores nothing.
  const PackedRing& packed = schedule.packed;
  const int width = schedule.warp_columns;
  const int own = min(warp * width, packed.columns - width);
  Patch patch{row, column + own, own == warp * width ? width : 0};
  float totals[kRows / 2] = {};
  const auto sum = [&](auto reader) {
    if constexpr (kBatch) return multiply_in_warpgroup<T, kRows, kBatch>(packed, reader, stage, totals);
    else if constexpr (kUsesWarpgroups<kRows>) {
      multiply_in_warpgroup<T, kRows>(packed, reader, stage, totals);
    } else {
      multiply_in_warp<T, kRows>(packed, reader, stage, totals);
    }
  };
  const auto multiply = [&] {
    if (schedule.knobs.trace && column == blockIdx.x * packed.columns) mark(schedule, 1), stage.wait_until_filled(), mark(schedule, 2);
    if constexpr (kRows <= 32) {
      if (width < kWarpColumns) return with_reader<T, 1>(packed, own, sum), mark(schedule, 3);
    }
    with_reader<T>(packed, own, sum);
    mark(schedule, 3);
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

// With few rows it leaves registers for a block of the next product.
template <typename T, int kRows, int kBatch, typename Output>
__global__ void __maxnreg__(kUsesWarpgroups<kRows> || kBatch ? 168 : 96)
    packed_product(const __grid_constant__ PackedMaps maps, const __grid_constant__ CUtensorMap x,
                   const __grid_constant__ Product product, const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  mark(schedule, 0);
  const PackedRing& packed = schedule.packed;
  Stage stage(packed.ring, shared);
  const int warp = own_warp();
  if (warp == schedule.consumers) stage.init_barriers(schedule.consumers);
  __syncthreads();
  if (warp == schedule.consumers) {
    prefetch_map(maps.scales);
    const Stage first = stage;
    int issued = 0;
    for_own_tiles<kRows>(schedule, [&](int, int column) {
      for_each_slice(packed, stage, [&](int slice) {
        if (issued++ == schedule.knobs.lead && issued > 1 && issued <= packed.ring.stages) first.wait_until_filled();
        if (!is_elected()) return;
        barrier_arrive_expecting(stage.filled(), packed.weight_bytes);
        copy_box(stage.first(), maps.codes, column, slice * packed.lines, stage.filled(), schedule.row_tiles == 1);
        copy_box(stage.first() + packed.layout.codes_bytes, maps.scales, column / kWarpColumns,
                 slice * packed.groups, stage.filled());
      });
    });
  } else if (warp > schedule.consumers + 1) {
    wait_for_previous_kernel();
    __nanosleep(1000);
  } else if (warp > schedule.consumers) {
    prefetch_map(x);
    wait_for_previous_kernel();
    for_own_tiles<kRows>(schedule, [&](int row, int) {
      if (schedule.knobs.vectors) return fetch_by_vectors(product, packed, kRows, stage);
      fetch_rows(packed, x, row, stage);
    });
    if (schedule.knobs.next) prefetch_next(schedule.knobs);
    if (schedule.knobs.vectors) wait_for_vectors();
  } else {
    for_own_tiles<kRows>(schedule, [&](int row, int column) {
      consume<T, kRows, kBatch>(product, output, schedule, row, column, stage, warp);
    });
    mark(schedule, 4);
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
  const Knobs knobs = draftline_knobs;
  Schedule schedule{packed, row_tiles, tiles, tile.warps, kWarpColumns, knobs};
  if (kRows <= 32 && tile.warps <= (knobs.halves ? knobs.halves : kRows <= 16 ? 2 : 0)) schedule.consumers *= 2, schedule.warp_columns /= 2;
  if (kUsesWarpgroups<kRows> || knobs.batch) schedule.consumers = ceil_div(schedule.consumers, 4) * 4;
  auto kernel = packed_product<T, kRows, 0, Output>;
  if constexpr (!std::is_same_v<T, __half> && !std::is_same_v<Output, GatedOutput<true>> && !std::is_same_v<Output, PlainOutput>) {
    if (knobs.batch == 2) kernel = packed_product<T, kRows, 2, Output>;
    if (knobs.batch == 4) kernel = packed_product<T, kRows, 4, Output>;
  }
  int warps = schedule.consumers + kFetchers;
  if (knobs.crowd) {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, kernel);
    warps = std::max<int>(warps, 2 * (512 / (ceil_div(attributes.numRegs, 8) * 8)) + 1);
  }
  const hopper::Grid grid{blocks, warps * kWarpSize, std::max<int>(packed.ring.bytes, knobs.least_shared)};
  hopper::launch_early(
      kernel, grid, stream, packed.maps(tile, product.weight, product.columns),
      map_of(product.x, product.rows, product.depth, kRows, packed.ring.steps), product, schedule, output);
  check_launch("packed_product");
}

}  // namespace

void launch_product(const Product& product, PackedTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  with_types(product, any_output,
             [&](auto number, const auto& output) { launch<decltype(number)>(product, tile, output, stream); });
}

}  // namespace draftline
