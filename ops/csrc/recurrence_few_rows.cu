// All of Gated DeltaNet in one kernel, for runs of a few rows. A block has one head of a run.
//
// It takes so little shared memory that it can start beside the product that makes its rows, and replays the
// rows of the pass before meanwhile. No other kernel of a pass touches the layer's state, so that is saved
// early too. The run's rows go to the rings' spare places, which no block reads.
#include "recurrence_state.cuh"

namespace draftline::recurrence {
namespace {

constexpr int kWarps = kFewRows;
constexpr int kThreads = kWarps * kWarpSize;
[[maybe_unused]] constexpr int kHalfOfWarps = kWarps / 2;
using OwnState = State<kHeadSize / kAbreast / kWarps>;

struct alignas(16) Row {
  float parts[kKinds][kHeadSize];  // The answers replace the values.
  Rates rates;
};

template <typename T>
__device__ void replay(const Problem& problem, const Run& run, int head, int first_feature, OwnState& state) {
  const auto part_at = [&](int past, int kind) {
    return static_cast<const T*>(problem.past_mixed) + int64_t{past} * problem.channels +
           part_of(problem, head, kind) * kHeadSize;
  };
  // So that only the first row waits for the GPU's memory.
  if (const int later = run.held + 1 + hopper::own_warp(); later < run.position) {
    const int past = ring_row(problem, run.slot, later);
    for (int kind : {kKey, kValue}) hopper::prefetch_line(part_at(past, kind) + own_lane() * kPerLane);
    hopper::prefetch_line(problem.past_rates + (past * 2 + own_lane() % 2) * problem.heads + head);
  }
#pragma unroll 1
  for (int position = run.held; position < run.position; ++position) {
    const int past = ring_row(problem, run.slot, position);
    const Share key(part_at(past, kKey));
    const auto values = OwnState::own_values(part_at(past, kValue) + first_feature);
    const Rates rates = load_rates(problem, problem.past_rates, past, head);
    state.take_in(key, state.recall(key), values, rates);
    state.save_if_due(problem, run, position + 1);
  }
}

// One part of the first or the second half of a run's rows.
template <typename T>
class Convolution {
 public:
  // Reads only what earlier passes wrote.
  __device__ Convolution(const Problem& problem, const Run& run, int head, int kind, bool is_second)
      : kind_(kind), part_(part_of(problem, head, kind)), remembers_(stores(problem, head, kind)) {
    const int half = (run.count + 1) / 2;
    first_ = is_second ? half : 0;
    end_ = is_second ? run.count : half;
    load_taps(problem, part_, taps_);
#pragma unroll
    for (int at = 0; at < kTaps - 1; ++at) {
      if (row_of(at) < 0) inputs_[at] = past_input(problem, run.slot, run.position + row_of(at), part_);
    }
  }

  __device__ void finish(const Problem& problem, const Run& run, Row* rows) {
    const Packed* own = cell(problem.projected, run.first + row_of(0), problem.width, part_);
#pragma unroll
    for (int at = 0; at < kInputs; ++at) {
      if (row_of(at) >= 0 && row_of(at) < end_) inputs_[at] = own[at * (problem.width / kPerLane)];
    }
#pragma unroll 1  // The code is fetched as it runs, so less of it is faster.
    for (int row = first_; row < end_; ++row) {
      const int position = run.position + row;
      Window window;
      for (int back = 0; back < kTaps; ++back) window[back] = inputs_[kTaps - 1 - back];
      for (int at = 1; at < kInputs; ++at) inputs_[at - 1] = inputs_[at];
      const Packed mixed = convolved<T>(window, taps_, kind_ != kValue);
      reinterpret_cast<Floats*>(rows[row].parts[kind_])[own_lane()] = widened<T>(mixed);
      if (!remembers_) continue;
      remember(problem, ring_row(problem, run.slot, position), part_, window[0], mixed);
      if (position + 1 == run.mark) save_window(problem, run.snapshot, position, part_, window);
    }
  }

 private:
  static constexpr int kInputs = kTaps - 1 + kFewRows / 2;

  __device__ int row_of(int input) const { return first_ + input - (kTaps - 1); }

  int kind_, part_, first_, end_;
  bool remembers_;
  Floats taps_[kTaps];
  Packed inputs_[kInputs] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) few_rows(const Problem problem) {
#if __CUDA_ARCH__ == 900
  extern __shared__ Floats shared[];
  Row* rows = reinterpret_cast<Row*>(shared);
  const int head = blockIdx.x % problem.heads, warp = hopper::own_warp(), lane = own_lane();
  const Run run(problem, blockIdx.x / problem.heads);
  const bool norms = warp < run.count;
  if (run.is_padding()) {
    hopper::wait_for_previous_kernel();
    if (norms) store_output(problem, run.first + warp, head, {});
    return;
  }
  const int first_feature = warp * OwnState::kFeatures, kind = warp % kHalfOfWarps;
  OwnState state(problem, run, head, first_feature);
  Convolution<T> convolution(problem, run, head, min(kind, int{kValue}), warp >= kHalfOfWarps);
  const float decay = problem.decay[head], decay_bias = problem.decay_bias[head];
  const Floats gains = own_floats(problem.gain);
  replay<T>(problem, run, head, first_feature, state);

  hopper::wait_for_previous_kernel();
  hopper::let_next_kernel_start();
  const Packed gates = norms ? load_gates(problem, run.first + warp, head) : Packed{};
  if (kind < kKinds) {
    convolution.finish(problem, run, rows);
  } else if (warp < kHalfOfWarps && lane < run.count) {
    const Rates rates = rates_of(raw_rates<T>(problem, run.first + lane, head), decay, decay_bias);
    rows[lane].rates = rates;
    store_rates(problem, problem.past_rates, ring_row(problem, run.slot, run.position + lane), head, rates);
  }
  __syncthreads();
#pragma unroll 1
  for (int at = 0; at < run.count; ++at) {
    float* features = rows[at].parts[kValue] + first_feature;
    const Share key(rows[at].parts[kKey]);
    state.take_in(key, state.recall(key), OwnState::own_values(features), rows[at].rates);
    const float answer = state.answer(Share(rows[at].parts[kQuery]));
    __syncwarp();
    if (lane < OwnState::kFeatures) features[lane] = answer;
    state.save_if_due(problem, run, run.position + at + 1);
  }
  __syncthreads();
  if (norms) {
    const Floats answers = own_floats(rows[warp].parts[kValue]);
    store_output(problem, run.first + warp, head, normed_and_gated<T>(answers, gates, gains, problem.eps));
  }
#else
  __trap();
#endif
}

}  // namespace

void launch_few_rows(const Problem& problem, cudaStream_t stream) {
  const hopper::Grid grid{problem.runs * problem.heads, kThreads, int(problem.longest * sizeof(Row))};
  const auto kernel = problem.type == FloatType::kFloat16 ? few_rows<__half> : few_rows<__nv_bfloat16>;
  hopper::launch_early(kernel, grid, stream, problem);
  check_launch("delta_net");
}

}  // namespace draftline::recurrence
