// With many rows a product is a race to keep the tensor cores fed. A block stays on its processor and takes
// tile after tile: one thread fills a ring of shared memory, on into the next tile while the last is stored,
// and two warpgroups each take 64 rows down the whole depth in one accumulator. Blocks may work in pairs on
// the same columns, each fetching half of the weights for both, since L2 cannot feed all of them singly.
#include <algorithm>

#include "hopper.cuh"
#include "tensor_map.h"
#include "warpgroup.cuh"
#include "wide_epilogue.cuh"

namespace draftline {
namespace {

constexpr int kConsumers = 2;
constexpr int kTileRows = kConsumers * warpgroup::kRows;
constexpr int kThreads = (kConsumers + 1) * warpgroup::kThreads;
constexpr int kPatchBytes = kTileRows / kWarpRows * sizeof(Patch);

// A stage holds one line of each of the tile's rows of x, then of each of its weight rows.
template <int kColumns>
struct Ring {
  static constexpr int kStageBytes = (kTileRows + kColumns) * kLineBytes;
  static constexpr int kStages = (hopper::kMaxSharedBytes - kPatchBytes) / (kStageBytes + 16);
  static constexpr int kBytes = kStages * (kStageBytes + 16);

  __device__ uint32_t x() const { return base + stage * kStageBytes; }
  __device__ uint32_t weights() const { return x() + kTileRows * kLineBytes; }
  __device__ uint32_t filled() const { return base + kStages * kStageBytes + 16 * stage; }
  __device__ uint32_t drained() const { return filled() + 8; }

  __device__ void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  uint32_t base;
  int stage = 0, lap = 0;
};

// Tiles are numbered down the rows first, so that those which share weights run together.
struct Tiling {
  int cluster, row_tiles, count;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

template <int kColumns>
__device__ void feed(const Product& product, const Maps& maps, Tiling tiling, Ring<kColumns> ring) {
  const int share = kColumns / tiling.cluster, first_shared = blockIdx.x % tiling.cluster * share;
  prefetch_map(maps.x);
  prefetch_map(maps.weight);
  wait_for_previous_kernel();
  for (int tile = blockIdx.x; tile < tiling.count; tile += gridDim.x) {
    const int row = tile % tiling.row_tiles * kTileRows;
    const int column = tile / tiling.row_tiles * kColumns + first_shared;
    for (int step = 0; step < product.depth / kDepthStep; ++step, ring.advance()) {
      barrier_wait(ring.drained(), ring.lap ^ 1);
      barrier_arrive_expecting(ring.filled(), ring.kStageBytes);
      copy_box(ring.x(), maps.x, row, step, ring.filled());
      if (tiling.cluster == 1) {
        copy_box(ring.weights(), maps.weight, column, step, ring.filled());
      } else {
        copy_box_to_pair(ring.weights() + first_shared * kLineBytes, maps.weight, column, step,
                         ring.filled());
      }
    }
  }
}

template <typename T, int kColumns>
__device__ void multiply(const Product& product, int cluster, int consumer, Ring<kColumns>& ring,
                         float (&totals)[kColumns / 2]) {
  const auto release = [&, block = threadIdx.x % warpgroup::kThreads](uint32_t barrier) {
    if (block < cluster) barrier_arrive_in_block(barrier, block);
  };
  uint32_t previous = 0;
  warpgroup::pin(totals);
  for (int step = 0; step < product.depth / kDepthStep; ++step, ring.advance()) {
    const uint32_t x = ring.x() + consumer * warpgroup::kRows * kLineBytes;
    barrier_wait(ring.filled(), ring.lap);
    warpgroup::begin_batch();
#pragma unroll
    for (int byte = 0; byte < kLineBytes; byte += 32) {
      warpgroup::multiply_add<T>(totals, warpgroup::describe(x + byte),
                                 warpgroup::describe(ring.weights() + byte));
    }
    warpgroup::end_batch();
    warpgroup::wait_for_batches<1>();
    if (step) release(previous);
    previous = ring.drained();
  }
  warpgroup::wait_for_batches<0>();
  release(previous);
  warpgroup::pin(totals);
}

template <typename T, int kColumns, typename Output>
__device__ void consume(const Product& product, const Output& output, Tiling tiling, Ring<kColumns> ring,
                        Patch* patches) {
  const int warp = (threadIdx.x - warpgroup::kThreads) / kWarpSize;
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int tile = blockIdx.x; tile < tiling.count; tile += gridDim.x) {
    const int row = tile % tiling.row_tiles * kTileRows + warp * kWarpRows;
    const WideEpilogue<T, kColumns, Output> epilogue(product, output, row,
                                                     tile / tiling.row_tiles * kColumns);
    float totals[kColumns / 2] = {};
    multiply<T>(product, tiling.cluster, warp / 4, ring, totals);
    epilogue.finish(totals, patches[warp]);
  }
}
#endif

template <typename T, int kColumns, typename Output>
__global__ void __launch_bounds__(kThreads, 1)
    wide_product(const __grid_constant__ Maps maps, const Product product, const Output output,
                 const Tiling tiling) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  const Ring<kColumns> ring{static_cast<uint32_t>(__cvta_generic_to_shared(shared))};
  if (threadIdx.x < ring.kStages) {
    const Ring<kColumns> own{ring.base, static_cast<int>(threadIdx.x)};
    barrier_init(own.filled(), 1);
    barrier_init(own.drained(), kConsumers * tiling.cluster);
    fence_copy_engine();
  }
  sync_cluster();
  // Neither block of a pair may end while the other can still signal it.
  if (threadIdx.x < warpgroup::kThreads) {
    warpgroup::shrink_registers_to<40>();
    if (threadIdx.x == 0) feed(product, maps, tiling, ring);
    __syncwarp();
    sync_cluster();
  } else {
    warpgroup::grow_registers_to<232>();
    consume<T>(product, output, tiling, ring, reinterpret_cast<Patch*>(shared + ring.kBytes));
    sync_cluster();
  }
#else
  __trap();
#endif
}

template <typename T, int kColumns, typename Output>
void launch(const Product& product, int cluster, const Output& output, cudaStream_t stream) {
  const int row_tiles = ceil_div(product.rows, cluster * kTileRows) * cluster;
  const Tiling tiling{cluster, row_tiles, row_tiles * static_cast<int>(ceil_div(product.columns, kColumns))};
  const int blocks = std::min(tiling.count, hopper::processor_count() / cluster * cluster);
  const Maps maps{map_of(product.weight, product.columns, product.depth, kColumns / cluster, 1),
                  map_of(product.x, product.rows, product.depth, kTileRows, 1)};
  hopper::launch_early(wide_product<T, kColumns, Output>,
                       {blocks, kThreads, Ring<kColumns>::kBytes + kPatchBytes, cluster}, stream, maps,
                       product, output, tiling);
  check_launch("wide_product");
}

template <typename T, typename Output>
void launch_for_tile(const Product& product, WideTile tile, const Output& output, cudaStream_t stream) {
  if (tile.columns == 128) return launch<T, 128>(product, tile.cluster, output, stream);
  launch<T, 256>(product, tile.cluster, output, stream);
}

}  // namespace

void launch_product(const Product& product, WideTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  std::visit(
      [&](const auto& output) {
        if (product.type == FloatType::kFloat16)
          return launch_for_tile<__half>(product, tile, output, stream);
        launch_for_tile<__nv_bfloat16>(product, tile, output, stream);
      },
      any_output);
}

}  // namespace draftline
