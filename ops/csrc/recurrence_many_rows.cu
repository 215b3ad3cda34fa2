// Gated DeltaNet for long runs, in three kernels. Only the scan goes row by row, so it does nothing else, and
// a head's value features are spread over several processors.
#include "recurrence_state.cuh"

namespace draftline::recurrence {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kConvolvedRows = 8;
constexpr int kTileRows = 32;

// A long scan must have the GPU to itself. If it started early, two of its blocks could share a processor.
[[maybe_unused]] __device__ inline void start_next_if_short(const Problem& problem) {
  if (problem.longest <= kTileRows) hopper::let_next_kernel_start();
}

// A warp has one part of some rows.
template <typename T>
__global__ void __launch_bounds__(kThreads) convolve(const Problem problem) {
#if __CUDA_ARCH__ == 900
  const int parts = problem.channels / kHeadSize, task = blockIdx.x * kWarps + hopper::own_warp();
  const int part = task % parts, head = part - 2 * problem.key_heads, first = task / parts * kConvolvedRows;
  const int lane = own_lane(), count = min(problem.rows - first, kConvolvedRows);
  Floats taps[kTaps];
  load_taps(problem, part, taps);
  // Lane n looks up row n. Most rows have their whole window in this pass, and no snapshot wants it.
  int slot = 0, position = 0, here = 1;
  bool is_marked = false;
  if (lane < count) {
    const int row = first + lane;
    slot = problem.slots[row];
    position = problem.positions[row];
    for (int back = 1; back < kTaps; ++back) {
      here += (problem.slots[max(row - back, 0)] == slot) & (here == back) & (back <= min(row, position));
    }
    is_marked = problem.states && position >= 0 && position + 1 == problem.marks[slot];
  }
  const unsigned unusual = __ballot_sync(kAllLanes, here < kTaps || is_marked);
  hopper::wait_for_previous_kernel();
  start_next_if_short(problem);

  Packed inputs[kConvolvedRows + kTaps - 1];
#pragma unroll
  for (int at = 0; at < kConvolvedRows + kTaps - 1; ++at) {
    const int row = min(max(first + at - (kTaps - 1), 0), problem.rows - 1);
    inputs[at] = *cell(problem.projected, row, problem.width, part);
  }
  if (head >= 0 && lane < count) {
    const Rates raw = raw_rates<T>(problem, first + lane, head);
    const Rates rates = rates_of(raw, problem.decay[head], problem.decay_bias[head]);
    store_rates(problem, problem.rates, first + lane, head, rates);
  }
#pragma unroll
  for (int at = 0; at < kConvolvedRows; ++at) {
    if (at >= count) break;
    Window window;
    for (int back = 0; back < kTaps; ++back) window[back] = inputs[at + kTaps - 1 - back];
    if (unusual >> at & 1) {
      const auto of_row = [&](int value) { return __shfl_sync(kAllLanes, value, at); };
      const int its_slot = of_row(slot), its_position = of_row(position), its_here = of_row(here);
#pragma unroll
      for (int back = 1; back < kTaps; ++back) {
        if (back >= its_here) window[back] = past_input(problem, its_slot, its_position - back, part);
      }
      if (of_row(is_marked)) save_window(problem, problem.snapshots[its_slot], its_position, part, window);
    }
    *cell(problem.mixed, first + at, problem.channels, part) = convolved<T>(window, taps, head < 0);
  }
#else
  __trap();
#endif
}

using OwnState = State<2>;
constexpr int kScanFeatures = 32;
constexpr int kScanWarps = kScanFeatures / OwnState::kFeatures;
constexpr int kScanThreads = (kScanWarps + kWarps) * kWarpSize;
constexpr int kBlocksPerHead = kHeadSize / kScanFeatures;

struct alignas(16) Tile {
  float keys[kTileRows + 1][kHeadSize];  // The scan reads one ahead.
  float queries[kTileRows][kHeadSize];
  float values[kTileRows][kScanFeatures];
  Rates rates[kTileRows];
};

// Both kinds of warp come here once for each tile, from places of their own. The gatherers have filled it by
// then, and the others are done with the one before.
[[maybe_unused]] __device__ inline void hand_over_tile() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Brings the rows from position `start` on into the tile. All loads are in flight before the first is used.
template <typename T>
__device__ void gather(const Problem& problem, const Run& run, int head, int first_feature, int start,
                       int warp, Tile& tile) {
  constexpr int kOwnRows = kTileRows / kWarps;
  const int lane = own_lane(), count = min(run.end() - start, kTileRows);
  const int value_cell = lane - first_feature / kPerLane;
  const bool has_value = value_cell >= 0 && value_cell < kScanFeatures / kPerLane;
  const auto row_of = [&](int position) {
    return position < run.position ? ring_row(problem, run.slot, position)
                                   : run.first + position - run.position;
  };
  // Lane n looks up the warp's row n. Past the run's end that is the last one again.
  const int own = warp + lane % kOwnRows * kWarps, position = start + min(own, count - 1);
  const int own_row = row_of(position);
  const Rates rates =
      load_rates(problem, position < run.position ? problem.past_rates : problem.rates, own_row, head);
  Packed loaded[kOwnRows][kKinds] = {};
#pragma unroll
  for (int at = 0; at < kOwnRows; ++at) {
    const bool is_past = start + min(warp + at * kWarps, count - 1) < run.position;
    const void* rows = is_past ? problem.past_mixed : problem.mixed;
    const int row = __shfl_sync(kAllLanes, own_row, at);
    for (int kind = 0; kind < kKinds; ++kind) {
      if (kind == kValue && !has_value) continue;
      loaded[at][kind] = *cell(rows, row, problem.channels, part_of(problem, head, kind));
    }
  }
#pragma unroll
  for (int at = 0; at < kOwnRows; ++at) {
    const int row = warp + at * kWarps;
    reinterpret_cast<Floats*>(tile.queries[row])[lane] = widened<T>(loaded[at][kQuery]);
    reinterpret_cast<Floats*>(tile.keys[row])[lane] = widened<T>(loaded[at][kKey]);
    if (has_value) reinterpret_cast<Floats*>(tile.values[row])[value_cell] = widened<T>(loaded[at][kValue]);
  }
  if (lane < kOwnRows) tile.rates[own] = rates;
}

// A block has some value features of one head of a run. Some warps scan a tile while others gather the next.
template <typename T>
__global__ void __launch_bounds__(kScanThreads, 2) scan(const Problem problem) {
#if __CUDA_ARCH__ == 900
  extern __shared__ Floats shared[];
  Tile* tiles = reinterpret_cast<Tile*>(shared);
  const int warp = hopper::own_warp(), lane = own_lane(), task = blockIdx.x / kBlocksPerHead;
  const int head = task % problem.heads, first_feature = blockIdx.x % kBlocksPerHead * kScanFeatures;
  const Run run(problem, task / problem.heads);
  if (run.is_padding()) return hopper::wait_for_previous_kernel();
  const int within = warp * OwnState::kFeatures;
  if (warp >= kScanWarps) {
    hopper::wait_for_previous_kernel();
    start_next_if_short(problem);
    for (int start = run.held, turn = 0; start < run.end(); start += kTileRows, turn ^= 1) {
      gather<T>(problem, run, head, first_feature, start, warp - kScanWarps, tiles[turn]);
      hand_over_tile();
    }
    return;
  }
  OwnState state(problem, run, head, first_feature + within);
  const int stride = problem.heads * kHeadSize;
  float* answers = problem.answers + int64_t{run.first + run.held - run.position} * stride +
                   head * kHeadSize + first_feature + within + lane;
  const int first_answered = lane < OwnState::kFeatures ? run.position : run.end();
  hopper::wait_for_previous_kernel();
  start_next_if_short(problem);
  for (int start = run.held, turn = 0; start < run.end(); start += kTileRows, turn ^= 1) {
    hand_over_tile();
    const Tile& tile = tiles[turn];
    const int count = min(run.end() - start, kTileRows);
    for (int at = 0; at < count;) {
      const int stop = min(run.next_save(start + at) - start, count);
      Share key(tile.keys[at]);
      auto recalled = state.recall(key);
#pragma unroll 4
      for (; at < stop; ++at, answers += stride) {
        state.take_in(key, recalled, OwnState::own_values(tile.values[at] + within), tile.rates[at]);
        // The next row waits for this sum, so it goes first, and the answer fills the wait.
        key = Share(tile.keys[at + 1]);
        recalled = state.recall(key);
        const float answer = state.answer(Share(tile.queries[at]));
        if (start + at >= first_answered) *answers = answer;
      }
      state.save_if_due(problem, run, start + stop);
    }
  }
#else
  __trap();
#endif
}

// A warp has one head of a row. The rings are written last, since the two kernels before read them.
template <typename T>
__global__ void __launch_bounds__(kThreads) norm_and_remember(const Problem problem) {
#if __CUDA_ARCH__ == 900
  const int task = blockIdx.x * kWarps + hopper::own_warp(), head = task % problem.heads;
  const int row = min(task / problem.heads, problem.rows - 1);
  const int slot = problem.slots[row], position = problem.positions[row];
  const int lap_later = row + problem.ring.by;
  const bool is_latest = lap_later >= problem.rows || problem.slots[lap_later] != slot;
  const Floats gains = own_floats(problem.gain);
  hopper::wait_for_previous_kernel();
  hopper::let_next_kernel_start();
  if (task / problem.heads > row) return;
  if (position < 0) return store_output(problem, row, head, {});
  const Floats answers = own_floats(problem.answers + int64_t{task} * kHeadSize);
  const Packed gates = load_gates(problem, row, head);
  store_output(problem, row, head, normed_and_gated<T>(answers, gates, gains, problem.eps));
  if (!problem.states || !is_latest) return;
  const int past = ring_row(problem, slot, position);
  if (own_lane() == 0) {
    store_rates(problem, problem.past_rates, past, head, load_rates(problem, problem.rates, row, head));
  }
  for (int kind = 0; kind < kKinds; ++kind) {
    if (!stores(problem, head, kind)) continue;
    const int part = part_of(problem, head, kind);
    const Packed input = *cell(problem.projected, row, problem.width, part);
    remember(problem, past, part, input, *cell(problem.mixed, row, problem.channels, part));
  }
#else
  __trap();
#endif
}

template <typename T>
void launch_all(const Problem& problem, cudaStream_t stream) {
  const auto run = [&](auto kernel, hopper::Grid grid) {
    hopper::launch_early(kernel, grid, stream, problem);
    check_launch("delta_net");
  };
  const auto of_warps = [](int64_t warps) { return hopper::Grid{int(ceil_div(warps, kWarps)), kThreads, 0}; };
  run(convolve<T>, of_warps(ceil_div(problem.rows, kConvolvedRows) * (problem.channels / kHeadSize)));
  run(scan<T>, {problem.runs * problem.heads * kBlocksPerHead, kScanThreads, 2 * sizeof(Tile)});
  run(norm_and_remember<T>, of_warps(int64_t{problem.rows} * problem.heads));
}

}  // namespace

void launch_many_rows(const Problem& problem, cudaStream_t stream) {
  if (problem.type == FloatType::kFloat16) return launch_all<__half>(problem, stream);
  launch_all<__nv_bfloat16>(problem, stream);
}

}  // namespace draftline::recurrence
