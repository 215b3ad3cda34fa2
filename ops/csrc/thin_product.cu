// With few rows a product is a race to read the weights. One thread feeds a ring of shared memory through the
// copy engine, and starts while the previous kernel still runs, since weights do not depend on it. The other
// warps each take 16 weight rows down the whole depth in one accumulator: the order that prefill uses too.
#include <algorithm>

#include "epilogues.cuh"
#include "hopper.cuh"
#include "tensor_map.h"

namespace draftline {
namespace {

constexpr int kWarpColumns = 16;
constexpr int kRowGroup = 8;
constexpr int kBarrierBytes = 256;
constexpr int kMaxStages = kBarrierBytes / 16;

// A stage holds some steps of the block's weight rows, then of x, each as [step][row][one line].
struct Ring {
  __host__ __device__ Ring(ThinTile tile, int x_rows, uint32_t base = 0)
      : base(base),
        stages(tile.stages),
        steps(tile.depth / kDepthStep),
        columns(tile.warps * kWarpColumns),
        stage_bytes((columns + x_rows) * steps * kLineBytes) {}

  __device__ uint32_t weights() const { return base + stage * stage_bytes; }
  __device__ uint32_t x() const { return weights() + columns * steps * kLineBytes; }
  __device__ uint32_t filled() const { return base + stages * stage_bytes + 16 * stage; }
  __device__ uint32_t drained() const { return filled() + 8; }

  __device__ void advance() {
    if (++stage == stages) stage = 0, lap ^= 1;
  }

  uint32_t base;
  int stages, steps, columns, stage_bytes;
  int stage = 0, lap = 0;
};

#if __CUDA_ARCH__ >= 900
using namespace hopper;

// A block's work in order: each of its groups of columns, a stage's worth of steps at a time.
struct Slice {
  int column, step;

  __device__ void advance(const Product& product, const Ring& ring) {
    if ((step += ring.steps) * kDepthStep >= product.depth) step = 0, column += gridDim.x * ring.columns;
  }
};

__device__ void feed(const Product& product, const Maps& maps, Ring ring) {
  const auto copy_weights = [&](const Ring& into, Slice slice) {
    barrier_arrive_expecting(into.filled(), into.stage_bytes);
    copy_box(into.weights(), maps.weight, slice.column, slice.step, into.filled());
  };
  const auto remains = [&](Slice slice) { return slice.column < product.columns; };
  Slice slice{static_cast<int>(blockIdx.x) * ring.columns, 0}, ahead = slice;

  prefetch_map(maps.x);
  for (Ring into = ring; remains(ahead) && !into.lap; ahead.advance(product, ring), into.advance()) {
    copy_weights(into, ahead);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int count = 0; remains(slice); slice.advance(product, ring), ring.advance(), ++count) {
    if (count >= ring.stages) {
      barrier_wait(ring.drained(), ring.lap ^ 1);
      copy_weights(ring, slice);
    }
    copy_box(ring.x(), maps.x, 0, slice.step, ring.filled());
  }
}

// The operands of one step: four multiplications of depth 16.
template <int kGroups>
struct Fragments {
  uint32_t weights[4][4], x[kGroups][2][4];

  __device__ void load(const Ring& ring, int step, int warp, int lane) {
    const auto swizzled = [](int row, int piece) {
      return row * kLineBytes + (piece ^ row % 8) * kVectorBytes;
    };
    const uint32_t weight_lines = ring.weights() + (step * ring.columns + warp * kWarpColumns) * kLineBytes;
    const uint32_t x_lines = ring.x() + step * kGroups * kRowGroup * kLineBytes;
    for (int part = 0; part < 4; ++part) {
      load_matrices(weights[part], weight_lines + swizzled(lane % 16, 2 * part + lane / 16));
      for (int group = 0; part % 2 == 0 && group < kGroups; ++group) {
        load_matrices(x[group][part / 2],
                      x_lines + swizzled(group * kRowGroup + lane % 8, 2 * part + lane / 8));
      }
    }
  }

  template <typename T>
  __device__ void add_to(float (&totals)[kGroups][4]) const {
    for (int part = 0; part < 4; ++part) {
      for (int group = 0; group < kGroups; ++group) {
        const auto& pair = x[group][part / 2];
        multiply_add<T>(totals[group], weights[part], pair[part % 2 * 2], pair[part % 2 * 2 + 1]);
      }
    }
  }
};

template <typename T, int kGroups>
__device__ void multiply(const Product& product, Ring& ring, int warp, int lane,
                         float (&totals)[kGroups][4]) {
  for (int left = product.depth / kDepthStep; left > 0; left -= ring.steps, ring.advance()) {
    const int last = min(ring.steps, left) - 1;
    barrier_wait(ring.filled(), ring.lap);
    // Each step's operands load while the one before multiplies: the chain of sums is the critical path.
    Fragments<kGroups> even, odd;
    even.load(ring, 0, warp, lane);
    for (int step = 0; step <= last; step += 2) {
      odd.load(ring, min(step + 1, last), warp, lane);
      even.template add_to<T>(totals);
      if (step == last) break;
      even.load(ring, min(step + 2, last), warp, lane);
      odd.template add_to<T>(totals);
    }
    __syncwarp();
    if (lane == 0) barrier_arrive(ring.drained());
  }
}

// A thread ends up with two neighbouring columns of two rows in each group of eight.
template <typename T, int kGroups, typename Output>
__device__ void consume(const Product& product, const Output& output, Ring ring, int warp, int lane) {
  constexpr int kCells = 2 * kGroups;
  const bool is_odd = lane / 4 % 2;
  const auto row_of = [&](int cell) { return cell / 2 * kRowGroup + lane % 4 * 2 + cell % 2; };
  for (int first = blockIdx.x * ring.columns; first < product.columns; first += gridDim.x * ring.columns) {
    const int column = first + warp * kWarpColumns + lane / 4 + (is_odd ? 7 : 0);
    const auto cell_at = [&](int cell) {
      return Cell{min(row_of(cell), product.rows - 1), min(column, product.columns - 2), product.columns};
    };
    const float2 bias = bias_at(product, cell_at(0));
    const auto load_at = [&](int cell) {
      return load(output, cell_at(cell), place_of(output, cell_at(cell).row));
    };
    decltype(load_at(0)) inputs[kCells];
    int64_t squares[kCells];
    for (int cell = 0; kLoadsEarly<Output> && cell < kCells; ++cell) inputs[cell] = load_at(cell);
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int cell = 0; cell < kCells; ++cell) {
      if (!kLoadsEarly<Output>) inputs[cell] = load_at(cell);
      squares[cell] = product.squares ? product.squares[cell_at(cell).row] : 0;
    }

    float totals[kGroups][4] = {};
    multiply<T>(product, ring, warp, lane, totals);

    int64_t own_sum = 0;
    for (int cell = 0; cell < kCells; ++cell) {
      const float scale = row_scale(product, squares[cell]);
      // The sums are of columns eight apart; one exchange makes them neighbours.
      const float low = totals[cell / 2][cell % 2], high = totals[cell / 2][cell % 2 + 2];
      const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
      const float left = __fadd_rn(__fmul_rn(is_odd ? other : low, scale), bias.x);
      const float right = __fadd_rn(__fmul_rn(is_odd ? high : other, scale), bias.y);
      const bool is_live = row_of(cell) < product.rows && column < product.columns;
      int64_t sum = store<T>(output, cell_at(cell), inputs[cell], left, right, is_live);
      if constexpr (std::is_same_v<Output, ResidualOutput>) {
        for (int distance = 4; distance < kWarpSize; distance *= 2)
          sum += __shfl_xor_sync(kAllLanes, sum, distance);
        if (cell == lane / 4) own_sum = sum;  // Each row goes to another lane, so one atomic adds them all.
      }
    }
    if constexpr (std::is_same_v<Output, ResidualOutput>) {
      if (lane / 4 < kCells && row_of(lane / 4) < product.rows) {
        finish_row(output, row_of(lane / 4), first + warp * kWarpColumns, own_sum);
      }
    }
  }
}
#endif

template <typename T, int kGroups, typename Output>
__global__ void __launch_bounds__((kThinMaxWarps + 1) * kWarpSize, 1)
    thin_product(const __grid_constant__ Maps maps, const Product product, const Output output,
                 const ThinTile tile) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(1024) char shared[];
  Ring ring(tile, kGroups * kRowGroup, static_cast<uint32_t>(__cvta_generic_to_shared(shared)));
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (threadIdx.x < ring.stages) {
    Ring own = ring;
    own.stage = threadIdx.x;
    barrier_init(own.filled(), 1);
    barrier_init(own.drained(), tile.warps);
    fence_copy_engine();
  }
  __syncthreads();
  if (warp == tile.warps) {
    if (lane == 0) feed(product, maps, ring);
  } else {
    consume<T, kGroups>(product, output, ring, warp, lane);
  }
#else
  __trap();
#endif
}

template <typename T, int kGroups, typename Output>
void launch(const Product& product, ThinTile tile, const Output& output, cudaStream_t stream) {
  tile.depth = std::min(tile.depth, product.depth);
  const Ring ring(tile, kGroups * kRowGroup);
  // As few blocks as take no extra turn, so that all finish together.
  const int groups = ceil_div(product.columns, ring.columns);
  const int turns = ceil_div(groups, hopper::processor_count()), blocks = ceil_div(groups, turns);
  const int slices = turns * ceil_div(product.depth, tile.depth);
  const int room = (hopper::kMaxSharedBytes - kBarrierBytes) / ring.stage_bytes;
  tile.stages = std::min({ring.stages, slices, kMaxStages, room});
  if (tile.stages < 1) throw std::runtime_error("a stage of the thin product does not fit in shared memory");

  const hopper::Grid grid{blocks, (tile.warps + 1) * kWarpSize,
                          kBarrierBytes + tile.stages * ring.stage_bytes};
  const Maps maps{map_of(product.weight, product.columns, product.depth, ring.columns, ring.steps),
                  map_of(product.x, product.rows, product.depth, kGroups * kRowGroup, ring.steps)};
  hopper::launch_early(thin_product<T, kGroups, Output>, grid, stream, maps, product, output, tile);
  check_launch("thin_product");
}

template <typename T, typename Output>
void launch_for_rows(const Product& product, ThinTile tile, const Output& output, cudaStream_t stream) {
  if (product.rows <= kRowGroup) return launch<T, 1>(product, tile, output, stream);
  if (product.rows <= 2 * kRowGroup) return launch<T, 2>(product, tile, output, stream);
  launch<T, 4>(product, tile, output, stream);
}

}  // namespace

void launch_product(const Product& product, ThinTile tile, const ProductOutput& any_output,
                    cudaStream_t stream) {
  std::visit(
      [&](const auto& output) {
        if (product.type == FloatType::kFloat16)
          return launch_for_rows<__half>(product, tile, output, stream);
        launch_for_rows<__nv_bfloat16>(product, tile, output, stream);
      },
      any_output);
}

}  // namespace draftline
