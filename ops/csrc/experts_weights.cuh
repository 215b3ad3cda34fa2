// The two kinds of weights that the experts' kernel streams through its ring and multiplies by. As in the
// thin kernel, they are the tensor cores' first operand, and one accumulator runs down the whole depth.
#pragma once

#include "experts.h"
#include "packed_ring.cuh"

namespace draftline::experts {

class PackedWeights {
 public:
  // `turns` is the most tiles that a block takes.
  PackedWeights(const Product& product, const PackedTile& tile, int all_columns, int64_t turns)
      : packed_(PackedRing::of(tile, product.depth, turns)),
        maps_(packed_.maps(tile, product.weight, all_columns)) {}

  __host__ __device__ const Ring& ring() const { return packed_.ring; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ void prefetch_maps() const {
    hopper::prefetch_map(maps_.codes), hopper::prefetch_map(maps_.scales);
  }

  __device__ void fetch(int column, bool is_read_once, Stage& stage) const {
    fetch_weights(packed_, maps_, column, is_read_once, stage);
  }

  template <typename T, int kRows>
  __device__ __forceinline__ void multiply(int warp, Stage& stage, float (&totals)[kRows / 2]) const {
    with_reader<T>(packed_, warp * kWarpColumns,
                   [&](auto reader) { multiply_in_warp<T, kRows, true>(packed_, reader, stage, totals); });
  }
#endif

 private:
  PackedRing packed_;
  PackedMaps maps_;
};

class DenseWeights {
 public:
  DenseWeights(const Product& product, const PackedTile& tile, int all_columns, int64_t turns)
      : ring_(ring_of(tile, product.depth, turns)),
        steps_(product.depth / kDepthStep),
        map_(map_of(product.weight, all_columns, product.depth, tile.warps * kWarpColumns, ring_.steps)) {}

  __host__ __device__ const Ring& ring() const { return ring_; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ void prefetch_maps() const { hopper::prefetch_map(map_); }

  __device__ void fetch(int column, bool is_read_once, Stage& stage) const {
#pragma unroll 1
    for (int step = 0; step < steps_; step += ring_.steps, stage.advance()) {
      stage.wait_until_drained();
      if (hopper::is_elected()) {
        hopper::barrier_arrive_expecting(stage.filled(), ring_.first_bytes);
        hopper::copy_box(stage.first(), map_, column, step, stage.filled(), is_read_once);
      }
    }
  }

  template <typename T, int kRows>
  __device__ __forceinline__ void multiply(int warp, Stage& stage, float (&totals)[kRows / 2]) const {
    static_assert(kRows == kRowGroup);
    const int lane = threadIdx.x % kWarpSize, column = warp * kWarpColumns + lane % 16;
#pragma unroll 1
    for (int left = steps_; left > 0; left -= ring_.steps, stage.advance()) {
      uint32_t columns = stage.first() + column * kLineBytes + (lane / 16 ^ lane % 8) * kVectorBytes;
      uint32_t rows = stage.second() + lane % 8 * kLineBytes + (lane / 8 ^ lane % 8) * kVectorBytes;
      stage.wait_until_filled();
#pragma unroll 2
      for (int step = 0; step < min(ring_.steps, left); ++step) {
        uint32_t weights[4][4], x[2][4];
        for (int part = 0; part < 4; ++part) {
          warp_matrix::load(weights[part], columns ^ part * 2 * kVectorBytes);
          if (part % 2 == 0) warp_matrix::load(x[part / 2], rows ^ part * 2 * kVectorBytes);
        }
        for (int part = 0; part < 4; ++part) {
          warp_matrix::multiply_add<T>(totals, weights[part], x[part / 2] + part % 2 * 2);
        }
        columns += ring_.first_step_bytes, rows += kRows * kLineBytes;
      }
      hopper::finish_shared_loads();
      hopper::barrier_arrive(stage.drained());
    }
  }
#endif

 private:
  static Ring ring_of(const PackedTile& tile, int whole_depth, int64_t turns) {
    const int depth = std::min(tile.depth, whole_depth), step_bytes = tile.warps * kWarpColumns * kLineBytes;
    const int stages = std::min<int64_t>(tile.stages, turns * ceil_div(whole_depth, depth));
    Ring ring(Ring::Bytes{depth / kDepthStep * step_bytes}, tile.rows, depth, stages);
    ring.first_step_bytes = step_bytes;
    return ring;
  }

  Ring ring_;
  int steps_;
  CUtensorMap map_;
};

}  // namespace draftline::experts
