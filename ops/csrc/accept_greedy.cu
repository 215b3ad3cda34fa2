// Argmax of every logits row, then the longest run of drafts that agrees with it.
//
// A few long rows would leave most of the GPU idle, so one kernel scans slices of rows and a second joins
// the slices and compares the drafts. A plain argmax over unsliced rows needs the first kernel only.
#include <algorithm>

#include "common.cuh"

namespace draftline {
namespace {

constexpr int kMaxScanThreads = 1024;
constexpr int kSlicedScanThreads = 256;
constexpr int kMatchThreads = 256;
constexpr int kLoadsInFlight = 4;
// Enough blocks to fill a large GPU.
constexpr int kWantedBlocks = 512;
// Up to this size, one block scans a row in about the time that a second launch would cost.
constexpr int64_t kOneLaunchRowBytes = 128 * 1024;
constexpr int32_t kUnusedCell = 1;

// A logit above its id, packed so that the larger key has the larger logit or, in a tie, the lower id.
using Key = uint64_t;

__device__ Key make_key(float logit, int id) {
  const uint32_t bits = logit == 0.0f ? 0u : __float_as_uint(logit);  // -0 ties with +0.
  const uint32_t ordered = (bits & 0x80000000u) ? ~bits : bits | 0x80000000u;
  const uint32_t rank = isnan(logit) ? 0xffffffffu : ordered;  // NaN wins, as in torch.argmax.
  return (Key{rank} << 32) | ~static_cast<uint32_t>(id);
}

__device__ int32_t id_of(Key key) { return static_cast<int32_t>(~static_cast<uint32_t>(key)); }

__device__ Key warp_max(Key key) {
  return warp_reduce(key, [](Key a, Key b) { return a > b ? a : b; });
}

// The result is valid in thread 0.
__device__ Key block_max(Key key) {
  __shared__ Key warp_keys[kMaxScanThreads / kWarpSize];
  key = warp_max(key);
  if (threadIdx.x % kWarpSize == 0) warp_keys[threadIdx.x / kWarpSize] = key;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return key;
  return warp_max(threadIdx.x < blockDim.x / kWarpSize ? warp_keys[threadIdx.x] : Key{0});
}

// Ids must be offered in rising order. Starting at id 0 makes that the answer for a row of -inf.
struct Best {
  float logit = -INFINITY;
  int id = 0;

  __device__ void offer(float other, int other_id) {
    if (!(other <= logit) && !isnan(logit)) {
      logit = other;
      id = other_id;
    }
  }
};

// Thread `thread` of `num_threads` takes its share of a row: single logits up to the first 16-byte
// boundary, whole vectors, then the single logits that remain.
template <typename T>
__device__ Key scan_row(const T* __restrict__ row, int vocab_size, int thread, int num_threads) {
  constexpr int kPerVector = kVectorBytes / sizeof(T);
  const int to_boundary = (0 - reinterpret_cast<uintptr_t>(row)) % kVectorBytes / sizeof(T);
  const int head = min(to_boundary, vocab_size);
  const int num_vectors = (vocab_size - head) / kPerVector;
  const int tail = head + num_vectors * kPerVector;
  const uint4* vectors = reinterpret_cast<const uint4*>(row + head);

  Best best;
  if (thread < head) best.offer(static_cast<float>(row[thread]), thread);
  for (int first = thread; first < num_vectors; first += kLoadsInFlight * num_threads) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int vector = first + load * num_threads;
      if (vector < num_vectors) loaded[load] = __ldg(vectors + vector);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int vector = first + load * num_threads;
      if (vector >= num_vectors) break;
      const T* logits = reinterpret_cast<const T*>(&loaded[load]);
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) {
        best.offer(static_cast<float>(logits[i]), head + vector * kPerVector + i);
      }
    }
  }
  if (thread < vocab_size - tail) best.offer(static_cast<float>(row[tail + thread]), tail + thread);
  return make_key(best.logit, best.id);
}

// Grid: (row, slice). Without `slice_keys`, each row is a whole request and is answered here.
template <typename T>
__global__ void __launch_bounds__(kMaxScanThreads) scan_logits(GreedyArgs args, Key* slice_keys) {
  const int64_t row = blockIdx.x;
  const T* logits = static_cast<const T*>(args.logits) + row * args.row_stride;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const Key key = block_max(scan_row(logits, args.vocab_size, thread, gridDim.y * blockDim.x));
  if (threadIdx.x != 0) return;
  if (slice_keys != nullptr) {
    slice_keys[row * gridDim.y + blockIdx.y] = key;
  } else {
    args.target_tokens[row] = args.accepted[row] = id_of(key);
    args.counts[row] = 1;
  }
}

// One block per request, one warp per row and one lane per slice.
__global__ void match_drafts(GreedyArgs args, const Key* slice_keys, int num_slices) {
  const Batch batch = args.batch;
  const int request = blockIdx.x;
  const int64_t generation = request - batch.num_context;
  const int num_drafts = generation < 0 ? 0 : batch.num_drafts;
  const int64_t first_row = generation < 0 ? request : batch.num_context + generation * batch.width();
  const int lane = threadIdx.x % kWarpSize;

  __shared__ int num_matched;
  if (threadIdx.x == 0) num_matched = num_drafts;
  __syncthreads();
  for (int i = threadIdx.x / kWarpSize; i <= num_drafts; i += blockDim.x / kWarpSize) {
    const int64_t row = first_row + i;
    const int32_t token = id_of(warp_max(lane < num_slices ? slice_keys[row * num_slices + lane] : Key{0}));
    if (lane != 0) continue;
    args.target_tokens[row] = token;
    if (i < num_drafts && args.draft_tokens[generation * num_drafts + i] != token) atomicMin(&num_matched, i);
  }
  __syncthreads();

  int32_t* accepted = args.accepted + request * batch.width();
  for (int i = threadIdx.x; i <= batch.num_drafts; i += blockDim.x) {
    accepted[i] = i <= num_matched ? args.target_tokens[first_row + i] : kUnusedCell;
  }
  if (threadIdx.x == 0) args.counts[request] = num_matched + 1;
}

struct ScanPlan {
  int num_slices;
  int num_threads;
  bool needs_match;
};

ScanPlan plan_scan(const GreedyArgs& args) {
  const int64_t row_bytes = int64_t{args.vocab_size} * (args.logits_type == FloatType::kFloat32 ? 4 : 2);
  const bool has_drafts = args.batch.num_drafts > 0;
  const int64_t useful_slices = ceil_div(row_bytes, kSlicedScanThreads * kLoadsInFlight * kVectorBytes);
  const int64_t wanted_slices = ceil_div(kWantedBlocks, args.batch.num_logit_rows());
  const int num_slices = static_cast<int>(std::min({useful_slices, wanted_slices, int64_t{kWarpSize}}));
  if (num_slices > 1 && !has_drafts && row_bytes <= kOneLaunchRowBytes) return {1, kMaxScanThreads, false};
  return {num_slices, kSlicedScanThreads, has_drafts || num_slices > 1};
}

}  // namespace

int64_t accept_greedy_scratch_words(const GreedyArgs& args) {
  const ScanPlan plan = plan_scan(args);
  return plan.needs_match ? args.batch.num_logit_rows() * plan.num_slices : 0;
}

void launch_accept_greedy(const GreedyArgs& args, uint64_t* scratch, cudaStream_t stream) {
  const ScanPlan plan = plan_scan(args);
  const dim3 grid(args.batch.num_logit_rows(), plan.num_slices);
  Key* slice_keys = plan.needs_match ? scratch : nullptr;
  with_float_type(args.logits_type, [&](auto type) {
    scan_logits<decltype(type)><<<grid, plan.num_threads, 0, stream>>>(args, slice_keys);
  });
  check_launch("scan_logits");
  if (!plan.needs_match) return;
  match_drafts<<<args.batch.size, kMatchThreads, 0, stream>>>(args, slice_keys, plan.num_slices);
  check_launch("match_drafts");
}

}  // namespace draftline
