// With few rows both steps are all latency. So a warp works alone, from registers: with no shared memory it
// fits beside the products before and after it, and has its weights by the time that its inputs come.
//
// A sum does not care in which order its terms lie, so each lane loads neighbouring ones of both operands.
#include "epilogues.cuh"
#include "hopper.cuh"
#include "lora.h"
#include "warp_matrix.cuh"

namespace draftline::lora {
namespace {

using namespace hopper;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSegment = 256;  // Inputs that one accumulator sums. This decides bits.
constexpr int kColumns = 128;  // Outputs of a warp.
constexpr int kPiece = 32;     // Inputs, or outputs, that a warp takes at a time.
constexpr int kPieces = kColumns / kPiece;
[[maybe_unused]] constexpr float kSumUnit = 0x1p32f;

// Adds 16 lines of weights by 8 rows. Lane 4 * line + quarter gives four terms of that line, of the one eight
// further, and of that row. It gets both lines' sums for the rows 2 * quarter and the next.
template <typename T>
__device__ void multiply(float (&sums)[4], uint2 low, uint2 high, uint2 row) {
  const uint32_t lines[] = {low.x, high.x, low.y, high.y}, terms[] = {row.x, row.y};
  warp_matrix::multiply_add<T>(sums, lines, terms);
}

template <typename Vector>
__device__ Vector load_if(bool is_wanted, const void* address) {
  return is_wanted ? *static_cast<const Vector*>(address) : Vector{};
}

// Each tile has `shares` warps. Tiles are filled from their first row on, and some are empty.
struct Worker {
  __device__ Worker(const Problem& problem, int shares) {
    const int warp = blockIdx.x * kWarps + own_warp(), tile = min(warp / shares, problem.tiles - 1);
    share = warp % shares;
    places = problem.places + tile * problem.all_modules;
    for (int half = 0; half < 2; ++half) {
      const int at = half * kWarpSize + lane;
      rows[half] = at < problem.tile_height ? problem.tile_rows[tile * problem.tile_height + at] : -1;
    }
    const int row_count =
        __popc(__ballot_sync(kAllLanes, rows[0] >= 0)) + __popc(__ballot_sync(kAllLanes, rows[1] >= 0));
    height = warp / shares < problem.tiles ? row_count : 0;
  }

  // The lane's row among the eight from `group` on.
  __device__ int row_in(int group) const {
    return __shfl_sync(kAllLanes, group < kWarpSize ? rows[0] : rows[1], group + line);
  }

  const int lane = threadIdx.x % kWarpSize, line = lane / 4, quarter = lane % 4;
  int share, height;
  int rows[2];
  const Place* places;
};

// A warp adds one segment's share of one module's Ax to the sums.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) shrink(const __grid_constant__ Problem problem, int shares) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  let_next_kernel_start();
  constexpr int kLoads = kSegment / kPiece;
  const Worker own(problem, shares);
  const int module = own.share % problem.modules, inputs = problem.inputs;
  const int first = own.share / problem.modules * kSegment + own.quarter * 8;
  const Place place = own.places[module];
  if (!own.height) return;
  const T* a = static_cast<const T*>(problem.weights) + int64_t{place.start} * kRankStep + first;
  for (int step = 0; step < place.steps; ++step) {
    uint4 low[kLoads], high[kLoads];
    const T* line = a + (step * kRankStep + own.line) * inputs;
    for (int at = 0; at < kLoads; ++at) {
      low[at] = load_if<uint4>(first + at * kPiece < inputs, line + at * kPiece);
      high[at] = load_if<uint4>(first + at * kPiece < inputs, line + 8 * inputs + at * kPiece);
    }
    for (int group = 0; group < own.height; group += kRowGroup) {
      const int row = own.row_in(group);
      const T* x = static_cast<const T*>(problem.x) + int64_t{max(row, 0)} * inputs;
      wait_for_previous_kernel();
      uint4 terms[kLoads];
      // Past the row's end the weights are zeros, so any terms will do.
      for (int at = 0; at < kLoads; ++at) {
        terms[at] = *reinterpret_cast<const uint4*>(x + min(first + at * kPiece, inputs - 8));
      }
      float sums[4] = {};
      for (int at = 0; at < kLoads; ++at) {
        multiply<T>(sums, {low[at].x, low[at].y}, {high[at].x, high[at].y}, {terms[at].x, terms[at].y});
        multiply<T>(sums, {low[at].z, low[at].w}, {high[at].z, high[at].w}, {terms[at].z, terms[at].w});
      }
      for (int at = 0; at < 4; ++at) {
        const int64_t owner = __shfl_sync(kAllLanes, row, 4 * (2 * own.quarter + at % 2));
        const int rank = (step * kMostModules + module) * kRankStep + at / 2 * 8 + own.line;
        auto* sum = reinterpret_cast<unsigned long long*>(problem.sums + owner * problem.sums_width + rank);
        if (owner >= 0) atomicAdd(sum, __float2ll_rz(sums[at] * kSumUnit));
      }
    }
  }
  wait_for_previous_kernel();
  for (int start = own.share * kRankStep; start < problem.sums_width; start += shares * kRankStep) {
    for (int group = 0; group < own.height; group += kRowGroup) {
      const int64_t row = own.row_in(group);
      auto* zeros = reinterpret_cast<uint4*>(problem.next_sums + row * problem.sums_width + start);
      for (int half = 0; half < 2 && row >= 0; ++half) zeros[4 * half + own.quarter] = {};
    }
  }
#else
  __trap();
#endif
}

// Four of a row's sums, as an operand.
template <typename T>
__device__ uint2 rounded_terms(const longlong2 (&sums)[2], float scale) {
  const auto pair = [&](longlong2 two) {
    const auto rounded = rounded_pair<T>(two.x * scale, two.y * scale);
    return reinterpret_cast<const uint32_t&>(rounded);
  };
  return {pair(sums[0]), pair(sums[1])};
}

// A lane has four neighbouring outputs in each piece, from `first` on.
struct Sources {
  __device__ Sources(const Problem& problem, int first) {
    for (int at = 0; at < kPieces; ++at) {
      const int column = first + at * kPiece;
      const uint4 four = load_if<uint4>(column < problem.outputs, problem.sources + column);
      of[4 * at] = four.x, of[4 * at + 1] = four.y, of[4 * at + 2] = four.z, of[4 * at + 3] = four.w;
    }
  }

  uint32_t of[4 * kPieces];
};

// One step of those outputs' lines of B.
template <typename T>
struct Lines {
  template <int kModules>
  __device__ Lines(const Problem& problem, const Sources& sources, const Place (&places)[kModules], int step,
                   int quarter) {
    for (int at = 0; at < 4 * kPieces; ++at) {
      const uint32_t module = sources.of[at] % kMostModules, output = sources.of[at] / kMostModules;
      Place place = places[0];
      for (int other = 1; other < kModules; ++other) place = module == other ? places[other] : place;
      const uint64_t line = place.start + place.steps * (problem.inputs + output) + step;
      const T* address = static_cast<const T*>(problem.weights) + line * kRankStep + 4 * quarter;
      terms[at] = load_if<uint2>(step < place.steps, address);
      modules |= module << 2 * at;
    }
  }

  __device__ int module(int at) const { return modules >> 2 * at & 3; }

  uint2 terms[4 * kPieces];
  uint32_t modules = 0;
};

// Each output meets the other modules' Ax with zeros.
template <typename T, int kModules>
__global__ void __launch_bounds__(kThreads, 4) expand(const __grid_constant__ Problem problem, int shares) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  let_next_kernel_start();
  const Worker own(problem, shares);
  const int first = own.share * kColumns + own.line * 4;
  const Sources sources(problem, first);
  Place places[kModules];
  int most_steps = 0;
  for (int module = 0; module < kModules; ++module) {
    places[module] = own.places[module];
    most_steps = max(most_steps, places[module].steps);
  }
  if (!own.height) return;

  Lines<T> b(problem, sources, places, 0, own.quarter);
  for (int group = 0; group < own.height; group += kRowGroup) {
    const int row = own.row_in(group);
    float totals[2 * kPieces][4];
    for (int at = 0; at < 8 * kPieces; ++at) totals[at / 4][at % 4] = -0.0f;
    for (int step = 0; step < most_steps; ++step) {
      if (most_steps > 1 && (group || step)) {
        b = {problem, Sources(problem, first), places, step, own.quarter};
      }
      wait_for_previous_kernel();
      longlong2 sums[kModules][2];
      const int64_t* own_sums = problem.sums + int64_t{row} * problem.sums_width + 4 * own.quarter;
      for (int at = 0; at < 2 * kModules; ++at) {
        const int rank = (step * kMostModules + at / 2) * kRankStep + at % 2 * 2;
        sums[at / 2][at % 2] = load_if<longlong2>(row >= 0, own_sums + rank);
      }
      const int64_t squares = load_if<int64_t>(problem.squares && row >= 0, problem.squares + row);
      const float scale = row_scale(problem, squares) * (1 / kSumUnit);
      for (int module = 0; module < kModules; ++module) {
        const uint2 terms = rounded_terms<T>(sums[module], scale);
        const auto if_own = [&](int at) {
          return kModules == 1 || b.module(at) == module ? b.terms[at] : uint2{};
        };
        for (int at = 0; at < 2 * kPieces; ++at) {
          multiply<T>(totals[at], if_own(2 * at), if_own(2 * at + 1), terms);
        }
      }
    }
    wait_for_previous_kernel();
    for (int odd = 0; odd < 2; ++odd) {
      const int64_t owner = __shfl_sync(kAllLanes, row, 4 * (2 * own.quarter + odd));
      for (int at = 0; at < kPieces; ++at) {
        const float *low = totals[2 * at], *high = totals[2 * at + 1];
        const int column = first + at * kPiece;
        auto* out = reinterpret_cast<float4*>(problem.out + owner * problem.outputs + column);
        if (owner >= 0 && column < problem.outputs) *out = {low[odd], low[2 + odd], high[odd], high[2 + odd]};
      }
    }
  }
#else
  __trap();
#endif
}

template <typename T>
void launch_both(const Problem& problem, cudaStream_t stream) {
  const auto run = [&](auto kernel, int shares) {
    const int blocks = ceil_div(problem.tiles * shares, kWarps);
    launch_early(kernel, {blocks, kThreads, 0}, stream, problem, shares);
    check_launch("lora_addend");
  };
  const decltype(&shrink<T>) expansions[] = {expand<T, 1>, expand<T, 2>, expand<T, 3>, expand<T, 4>};
  run(shrink<T>, problem.modules * ceil_div(problem.inputs, kSegment));
  run(expansions[problem.modules - 1], ceil_div(problem.outputs, kColumns));
}

}  // namespace

void launch(const Problem& problem, cudaStream_t stream) {
  if (problem.type == FloatType::kFloat16) return launch_both<__half>(problem, stream);
  launch_both<__nv_bfloat16>(problem, stream);
}

}  // namespace draftline::lora
