// With few rows a large product is a race to read the weights, and a small one is all latency. A warpgroup
// takes up to 64 weight rows down the whole depth in one accumulator: the order that prefill uses too. All
// that does not need x is done while the previous kernel still runs.
#include "ring.cuh"
#include "thin_epilogue.cuh"

namespace draftline {
namespace {

constexpr int kWeightWarp = kThinMaxWarps;
constexpr int kThreads = warpgroup::kThreads + kFetchers * kWarpSize;

// The weights are the ring's first operand. A block takes every `gridDim.x`th group of `columns`.
struct Schedule {
  Ring ring;
  int columns;
  bool reuses_stages;
  bool is_one_row;  // And one group of columns, in stages that are filled once.
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using namespace hopper;

template <bool kIsWeights>
__device__ void fetch(const Product& product, const CUtensorMap& map, const Schedule& schedule, Stage stage) {
  const Ring& ring = schedule.ring;
  const int bytes = kIsWeights ? ring.first_bytes : ring.stage_bytes - ring.first_bytes;
  prefetch_map(map);
  if (!kIsWeights) wait_for_previous_kernel();
  for (int column = blockIdx.x * schedule.columns; column < product.columns;
       column += gridDim.x * schedule.columns) {
#pragma unroll 1
    for (int step = 0; step * kDepthStep < product.depth; step += ring.steps, stage.advance()) {
      if (schedule.reuses_stages) stage.wait_until_drained();
      if (is_elected()) {
        barrier_arrive_expecting(stage.filled(), bytes);
        copy_box(kIsWeights ? stage.first() : stage.second(), map, kIsWeights ? column : 0, step,
                 stage.filled(), kIsWeights);
      }
    }
  }
}

// A lone row comes sooner without the copy engine. The first line of eight is not swizzled, and the other
// seven go into sums that nobody stores.
__device__ void fetch_row(const Product& product, const Ring& ring, const Stage first) {
  constexpr int kPieces = kLineBytes / kVectorBytes;
  const int lane = threadIdx.x % kWarpSize, steps = product.depth / kDepthStep,
            byte = lane % kPieces * kVectorBytes;
  wait_for_previous_kernel();
  Stage stage = first;
#pragma unroll 1
  for (int start = 0; start < steps; start += ring.steps, stage.advance()) {
#pragma unroll 1
    for (int step = lane / kPieces; step < min(ring.steps, steps - start); step += kWarpSize / kPieces) {
      copy_vector(stage.second() + step * kRowGroup * kLineBytes + byte,
                  static_cast<const char*>(product.x) + (start + step) * kLineBytes + byte);
    }
  }
  wait_for_vectors();
  __syncwarp();
  if (lane < ring.stages) barrier_arrive(first.filled(lane));
}

template <typename T, int kRows>
__device__ void multiply(const Product& product, const Schedule& schedule, Stage& stage,
                         warpgroup::Totals& totals) {
  warpgroup::pin(totals);
#pragma unroll 1
  for (int left = product.depth / kDepthStep; left > 0; left -= schedule.ring.steps, stage.advance()) {
    stage.multiply<T, kRows>(0, min(schedule.ring.steps, left), totals);
    if (!schedule.reuses_stages) continue;
    warpgroup::wait_for_batches<0>();
    if (threadIdx.x % kWarpSize == 0) barrier_arrive(stage.drained());
  }
  warpgroup::wait_for_batches<0>();
  warpgroup::pin(totals);
}

template <typename T, int kRows, bool kAdds, typename Output>
__device__ void consume(const Product& product, const Output& output, const Schedule& schedule, Stage stage,
                        int warp) {
  const int columns = warp * kWarpColumns < schedule.columns ? kWarpColumns : 0;
#pragma unroll 1
  for (int first = blockIdx.x * schedule.columns; first < product.columns;
       first += gridDim.x * schedule.columns) {
    warpgroup::Totals totals = {};
    multiply_and_store<T, kRows, kAdds>(product, output, {0, first + warp * kWarpColumns, columns}, totals,
                                        [&] { multiply<T, kRows>(product, schedule, stage, totals); });
  }
}
#endif

template <typename T, int kRows, bool kAdds, typename Output>
__global__ void __launch_bounds__(kThreads, 1)
    thin_product(const __grid_constant__ Maps maps, const __grid_constant__ Product product,
                 const __grid_constant__ Schedule schedule, const __grid_constant__ Output output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();  // At once, so that several small products can load their weights ahead.
  const Stage first(schedule.ring, shared);
  const int warp = own_warp();
  if (warp == kWeightWarp) first.init_barriers(kThinMaxWarps);
  __syncthreads();
  if (warp == kWeightWarp) return fetch<true>(product, maps.weight, schedule, first);
  if (warp > kWeightWarp && kRows == kRowGroup && schedule.is_one_row)
    return fetch_row(product, schedule.ring, first);
  if (warp > kWeightWarp) return fetch<false>(product, maps.x, schedule, first);
  consume<T, kRows, kAdds>(product, output, schedule, first, warp);
#else
  __trap();
#endif
}

template <typename T, int kRows, typename Output>
void launch(const Product& product, ThinTile tile, const Output& output, cudaStream_t stream) {
  const int columns = tile.warps * kWarpColumns, depth = std::min(tile.depth, product.depth);
  // As few blocks as take no extra turn, so that all finish together.
  const int groups = ceil_div(product.columns, columns);
  const int turns = ceil_div(groups, hopper::processor_count()), blocks = ceil_div(groups, turns);
  const int slices = turns * ceil_div(product.depth, depth);
  const Ring ring(columns, kRows, depth, std::min(tile.stages, slices));
  const Schedule schedule{ring, columns, ring.stages < slices,
                          product.rows == 1 && turns == 1 && ring.stages == slices};
  const Maps maps{map_of(product.weight, product.columns, product.depth, columns, ring.steps),
                  map_of(product.x, product.rows, product.depth, kRows, ring.steps)};
  const auto kernel =
      product.addend ? thin_product<T, kRows, true, Output> : thin_product<T, kRows, false, Output>;
  hopper::launch_early(kernel, {blocks, kThreads, ring.bytes}, stream, maps, product, schedule, output);
  check_launch("thin_product");
}

template <typename T, typename Output>
void launch_for_rows(const Product& product, ThinTile tile, const Output& output, cudaStream_t stream) {
  if (product.rows <= 8) return launch<T, 8>(product, tile, output, stream);
  if (product.rows <= 16) return launch<T, 16>(product, tile, output, stream);
  launch<T, 32>(product, tile, output, stream);
}

}  // namespace

void launch_product(const Product& product, ThinTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  with_types(product, any_output, [&](auto number, const auto& output) {
    launch_for_rows<decltype(number)>(product, tile, output, stream);
  });
}

}  // namespace draftline
