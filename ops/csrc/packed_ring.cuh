// Streams FP8 or INT4 weights through the ring and multiplies by them. As in the thin kernel, they are the
// tensor cores' first operand, and one accumulator runs down the whole depth.
#pragma once

#include "ring.cuh"
#include "thin_epilogue.cuh"
#include "unpacking.cuh"

namespace draftline {

struct PackedMaps {
  CUtensorMap codes, scales;
};

struct PackedRing {
  // `turns` is the most tiles that a block takes.
  static PackedRing of(const PackedTile& tile, int whole_depth, int64_t turns) {
    const int columns = tile.warps * kWarpColumns, line_depth = kLineBits / tile.bits;
    const int lines = std::min<int>(tile.depth / line_depth, ceil_div(whole_depth, line_depth));
    const int depth = lines * line_depth, groups = tile.group < whole_depth ? depth / tile.group : 0;
    const int group_bytes = columns * (tile.has_zeros ? 4 : 2), line_bytes = columns * kLineBytes;
    const PackedLayout layout{line_bytes, lines * line_bytes, groups ? group_bytes : 0, tile.has_zeros};
    const int bytes = layout.codes_bytes + std::max(groups, 1) * group_bytes;
    const int wanted = std::min<int64_t>(tile.stages, turns * ceil_div(whole_depth, depth));
    const Ring ring(Ring::Bytes{bytes}, tile.rows, depth, wanted);
    if (ring.stages < std::min(wanted, 2))
      throw std::runtime_error("two stages of the product do not fit in shared memory");
    return {ring, layout, tile.bits, tile.group, whole_depth, columns, lines, groups, bytes};
  }

  // The scales are seen as [group][warp][its columns' numbers].
  PackedMaps maps(const PackedTile& tile, const void* codes, int all_columns) const {
    const cuuint32_t numbers = kWarpColumns * (1 + tile.has_zeros), warps = all_columns / kWarpColumns;
    const cuuint64_t sizes[] = {numbers, warps, cuuint64_t(ceil_div(depth, group))};
    const cuuint64_t strides[] = {2 * numbers, 2 * cuuint64_t{numbers} * warps};
    const cuuint32_t box[] = {numbers, cuuint32_t(tile.warps), cuuint32_t(std::max(groups, 1))};
    return {map_of(codes, all_columns, ceil_div(depth, kLineBits / bits) * kDepthStep, columns, lines),
            swizzled_map(tile.scales, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                         CU_TENSOR_MAP_SWIZZLE_NONE)};
  }

  Ring ring;
  PackedLayout layout;
  int bits, group, depth, columns;
  int lines, groups;  // From one stage to the next.
  int weight_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Calls `fill` with the number of each slice of the depth, once its stage is free.
template <typename Fill>
__device__ void for_each_slice(const PackedRing& packed, Stage& stage, Fill fill) {
#pragma unroll 1
  for (int slice = 0; slice * packed.ring.steps * kDepthStep < packed.depth; ++slice, stage.advance()) {
    stage.wait_until_drained();
    fill(slice);
  }
}

// With `lets_x_pass`, for a block's first tile: the copy engine works in order, so x would otherwise come
// only after a whole ring of weights. If x takes long, the block is early, and had better fill the ring.
__device__ inline void fetch_weights(const PackedRing& packed, const PackedMaps& maps, int column,
                                     bool is_read_once, Stage& stage, bool lets_x_pass = false) {
  constexpr int kLead = 2, kPatienceCycles = 6000;
  for_each_slice(packed, stage, [&](int slice) {
    if (lets_x_pass && slice == kLead && packed.ring.stages > kLead) {
      hopper::barrier_wait_at_most(stage.filled(-kLead), 0, kPatienceCycles);
    }
    if (!hopper::is_elected()) return;
    hopper::barrier_arrive_expecting(stage.filled(), packed.weight_bytes);
    hopper::copy_box(stage.first(), maps.codes, column, slice * packed.lines, stage.filled(), is_read_once);
    hopper::copy_box(stage.first() + packed.layout.codes_bytes, maps.scales, column / kWarpColumns,
                     slice * packed.groups, stage.filled());
  });
}

__device__ inline void fetch_rows(const PackedRing& packed, const CUtensorMap& map, int row, Stage& stage) {
  for_each_slice(packed, stage, [&](int slice) {
    if (!hopper::is_elected()) return;
    hopper::barrier_arrive_expecting(stage.filled(), packed.ring.stage_bytes - packed.ring.first_bytes);
    hopper::copy_box(stage.second(), map, row, slice * packed.ring.steps, stage.filled());
  });
}

// Calls `multiply` with the number of turns in each stage, once it is filled. The last turn may pass the
// depth, where x is zero and the weights are finite.
template <typename Multiply>
__device__ __forceinline__ void for_each_stage(const PackedRing& packed, Stage& stage, Multiply multiply) {
  const int turns = packed.ring.steps / 2;
#pragma unroll 1
  for (int left = (packed.depth + kTurnDepth - 1) / kTurnDepth; left > 0; left -= turns, stage.advance()) {
    stage.wait_until_filled();
    multiply(min(turns, left));
  }
}

// For few rows, where unpacking sets the pace: these instructions take less of the warp's time. They lag
// behind the unpacking, so that neither waits for the other, and the first ones add zeros. With
// `kByLane` each lane releases a stage, an order that racecheck can follow where threads fill it.
template <typename T, int kRows, bool kByLane = false, typename Reader>
__device__ __forceinline__ void multiply_in_warp(const PackedRing& packed, Reader reader, Stage& stage,
                                                 float (&totals)[kRows / 2]) {
  constexpr int kGroups = kRows / kRowGroup, kLag = 4 / kGroups;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t own_x = lane % 8 * kLineBytes + (lane / 8 ^ lane % 8) * kVectorBytes;
  uint32_t weights[kLag][4] = {}, x[kLag / 2][kGroups][4] = {};
  const auto add = [&](int place) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      warp_matrix::multiply_add<T>(totals + 4 * group, weights[place], x[place / 2][group] + place % 2 * 2);
    }
  };
  for_each_stage(packed, stage, [&](int turns) {
    reader.start(stage.first());
    uint32_t lines = stage.second();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, lines += 2 * kRows * kLineBytes) {
#pragma unroll
      for (int part = 0; part < kTurnParts; ++part) {
        add(part % kLag);
        reader.unpack(part, weights[part % kLag], stage.first(), min(turn + 1, turns - 1));
#pragma unroll
        for (int group = 0; group < kGroups && part % 2; ++group) {
          const uint32_t rows = lines + (part / 4 * kRows + group * kRowGroup) * kLineBytes;
          warp_matrix::load(x[part % kLag / 2][group], rows + (own_x ^ part / 2 % 2 * 4 * kVectorBytes));
        }
      }
    }
    hopper::finish_shared_loads();
    __syncwarp();
    if (kByLane || lane == 0) hopper::barrier_arrive(stage.drained());
  });
#pragma unroll
  for (int place = 0; place < kLag; ++place) add(place);
}

// A batch of parts is unpacked while the tensor cores have those before it.
template <typename T, int kRows, int kBatch, typename Reader>
__device__ __forceinline__ void multiply_in_warpgroup(const PackedRing& packed, Reader reader, Stage& stage,
                                                      float (&totals)[kRows / 2]) {
  constexpr int kPending = 2, kStepBytes = kRows * kLineBytes;
  uint32_t to_release = 0;  // The stage before, which the tensor cores may still be reading.
  warpgroup::pin(totals);
  for_each_stage(packed, stage, [&](int turns) {
    reader.start(stage.first());
    uint32_t lines = stage.second();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, lines += 2 * kStepBytes) {
#pragma unroll
      for (int first = 0; first < kTurnParts; first += kBatch) {
        uint32_t weights[kBatch][4];
#pragma unroll
        for (int at = 0; at < kBatch; ++at) {
          reader.unpack(first + at, weights[at], stage.first(), min(turn + 1, turns - 1));
          warpgroup::pin(weights[at]);
        }
        warpgroup::begin_batch();
#pragma unroll
        for (int part = first; part < first + kBatch; ++part) {
          const uint64_t x = warpgroup::describe(lines) + part / 4 * kStepBytes / kVectorBytes + part % 4 * 2;
          warpgroup::multiply_add<T, kRows>(totals, weights[part - first], x);
        }
        warpgroup::end_batch();
        warpgroup::wait_for_batches<kPending>();
        if (first / kBatch == kPending && to_release) hopper::barrier_arrive(to_release);
      }
      to_release = 0;
    }
    to_release = threadIdx.x % kWarpSize == 0 ? stage.drained() : 0;
  });
  warpgroup::wait_for_batches<0>();
  warpgroup::pin(totals);
  if (to_release) hopper::barrier_arrive(to_release);
}

// Calls `multiply` with the reader of a warp's columns, from the stage's `column` on.
template <typename T, int kHalves = 2, typename Multiply>
__device__ __forceinline__ void with_reader(const PackedRing& packed, int column, Multiply multiply) {
  if (packed.bits == 8) return multiply(Unpacker<T, 8, kTurnDepth, kHalves>(packed.layout, column));
  if (packed.group == 32) return multiply(Unpacker<T, 4, 32, kHalves>(packed.layout, column));
  multiply(Unpacker<T, 4, kTurnDepth, kHalves>(packed.layout, column));
}
#endif

}  // namespace draftline
