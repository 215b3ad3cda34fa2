// The ring of shared memory through which both products stream their operands. One warp fetches the weights,
// and starts while the previous kernel still runs, since they do not depend on it. Another fetches x.
#pragma once

#include <algorithm>

#include "hopper.cuh"
#include "tensor_map.h"
#include "warpgroup.cuh"

namespace draftline {

constexpr int kMaxStages = 16;
constexpr int kBarrierBytes = 16 * kMaxStages;
constexpr int kFetchers = 2;

// A stage holds some steps of one operand, then of the other, each as [step][row][one line]. The barriers
// follow the last stage. The tensor cores read 64 rows of the first operand in any case: what they find past
// its own goes into sums that nobody stores.
struct Ring {
  Ring(int first_rows, int second_rows, int depth, int most_stages)
      : steps(depth / kDepthStep),
        first_step_bytes(first_rows * kLineBytes),
        first_bytes(steps * first_step_bytes),
        stage_bytes(first_bytes + steps * second_rows * kLineBytes) {
    const int read_rows = ceil_div(first_rows, warpgroup::kRows) * warpgroup::kRows;
    fit(most_stages, std::max(kBarrierBytes, (read_rows - first_rows - steps * second_rows) * kLineBytes));
  }

  // For a first operand of some other form, which the tensor cores do not read from here.
  struct Bytes {
    int count;
  };
  Ring(Bytes first, int second_rows, int depth, int most_stages)
      : steps(depth / kDepthStep),
        first_step_bytes(0),
        first_bytes(ceil_div(first.count, 8 * kLineBytes) * 8 * kLineBytes),
        stage_bytes(first_bytes + steps * second_rows * kLineBytes) {
    fit(most_stages, kBarrierBytes);
  }

  void fit(int most_stages, int tail) {
    stages = std::min({most_stages, kMaxStages, (hopper::kMaxSharedBytes - tail) / stage_bytes});
    if (stages < 1) throw std::runtime_error("a stage of the product does not fit in shared memory");
    bytes = stages * stage_bytes + tail;
  }

  int steps, first_step_bytes, first_bytes, stage_bytes, stages, bytes;
};

// Calls `launch` with a number of the product's type, and the output as what it is.
template <typename Launch>
void with_types(const Product& product, const ProductOutput& any_output, Launch launch) {
  std::visit(
      [&](const auto& output) {
        if (product.type == FloatType::kFloat16) return launch(__half{}, output);
        launch(__nv_bfloat16{}, output);
      },
      any_output);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A place in the ring.
class Stage {
 public:
  __device__ Stage(const Ring& ring, const void* shared)
      : ring_(ring),
        base_(__cvta_generic_to_shared(shared)),
        barriers_(base_ + ring.stages * ring.stage_bytes) {}

  // For one whole warp, at the first stage. A stage is drained once `releases` have come.
  __device__ void init_barriers(int releases) const {
    if (const int stage = threadIdx.x % kWarpSize; stage < ring_.stages) {
      hopper::barrier_init(filled(stage), kFetchers);
      hopper::barrier_init(drained(stage), releases);
    }
    hopper::publish_barriers();
    __syncwarp();
  }

  __device__ uint32_t first() const { return base_ + index_ * ring_.stage_bytes; }
  __device__ uint32_t second() const { return first() + ring_.first_bytes; }
  __device__ uint32_t filled(int later = 0) const { return barriers_ + 16 * (index_ + later); }
  __device__ uint32_t drained(int later = 0) const { return filled(later) + 8; }

  __device__ void wait_until_drained() const { hopper::barrier_wait(drained(), lap_ ^ 1); }
  __device__ void wait_until_filled() const { hopper::barrier_wait(filled(), lap_); }

  __device__ void advance() {
    if (++index_ == ring_.stages) index_ = 0, lap_ ^= 1;
  }

  // Starts adding the stage's first `steps` to the sums of the 64 rows from `row` on.
  template <typename T, int kColumns>
  __device__ __forceinline__ void multiply(int row, int steps, warpgroup::Totals& totals) const {
    uint32_t a = first() + row * kLineBytes, b = second();
    wait_until_filled();
#pragma unroll 1
    do {
      warpgroup::begin_batch();
#pragma unroll
      for (int part = 0; part < 4; ++part) {  // A descriptor counts in pieces of 16 bytes.
        warpgroup::multiply_add<T, kColumns>(totals, warpgroup::describe(a) + 2 * part,
                                             warpgroup::describe(b) + 2 * part);
      }
      warpgroup::end_batch();
      a += ring_.first_step_bytes, b += kColumns * kLineBytes;
    } while (--steps);
  }

 private:
  const Ring& ring_;
  const uint32_t base_, barriers_;
  int index_ = 0, lap_ = 0;
};
#endif

}  // namespace draftline
