// Acceptance of drafts that are nearly as likely as the target's best token.
#include "common.cuh"

namespace draftline {
namespace {

template <typename T>
__device__ bool is_candidate(int32_t draft, const T* values, const int64_t* ids, int top_k, float delta) {
  const float threshold = static_cast<float>(values[0]) - delta;
  for (int rank = 0; rank < top_k; ++rank) {
    if (rank > 0 && static_cast<float>(values[rank]) < threshold) return false;
    if (ids[rank] == draft) return true;
  }
  return false;
}

// Each lane tests its own draft positions; lane 0 writes the request's row and count.
template <typename T>
__device__ void accept_drafts(const RelaxedArgs& args, int request, float delta) {
  const Batch batch = args.batch;
  const int64_t generation = request - batch.num_context;
  const int64_t first_value = generation * batch.width() * args.top_k;
  const T* values = static_cast<const T*>(args.top_values) + first_value;
  const int64_t* ids = args.top_ids + first_value;
  const int32_t* drafts = args.draft_tokens + generation * batch.num_drafts;

  int num_matched = batch.num_drafts;
  for (int i = threadIdx.x; i < num_matched; i += kWarpSize) {
    const int64_t offset = int64_t{i} * args.top_k;
    if (!is_candidate(drafts[i], values + offset, ids + offset, args.top_k, delta)) num_matched = i;
  }
  num_matched = warp_reduce(num_matched, [](int a, int b) { return min(a, b); });
  if (threadIdx.x != 0) return;

  int32_t* accepted = args.accepted + request * batch.width();
  for (int i = 0; i < num_matched; ++i) accepted[i] = drafts[i];
  accepted[num_matched] = static_cast<int32_t>(ids[int64_t{num_matched} * args.top_k]);
  args.counts[request] = num_matched + 1;
}

__device__ void follow_thinking_markers(const RelaxedArgs& args, int request, float* slot_delta) {
  const int32_t* accepted = args.accepted + request * args.batch.width();
  const int count = min(args.counts[request], args.batch.num_drafts + 1);
  for (int i = 0; i < count; ++i) {
    if (accepted[i] == args.end_thinking) {
      *slot_delta = 0.0f;
    } else if (accepted[i] == args.begin_thinking) {
      *slot_delta = args.thinking_delta;
    }
  }
}

// One warp per request. A slot out of range counts as a delta of 0 and is never written.
template <typename T>
__global__ void accept_relaxed(RelaxedArgs args) {
  const int request = blockIdx.x;
  const int64_t slot = args.slot_ids_are_int64 ? static_cast<const int64_t*>(args.slot_ids)[request]
                                               : static_cast<const int32_t*>(args.slot_ids)[request];
  const bool has_slot = 0 <= slot && slot < args.num_slots;
  if (request >= args.batch.num_context) {
    accept_drafts<T>(args, request, has_slot ? args.slot_deltas[slot] : 0.0f);
  }
  __syncwarp();  // Every lane has read the delta before lane 0 changes it.
  if (threadIdx.x == 0 && has_slot) follow_thinking_markers(args, request, args.slot_deltas + slot);
}

}  // namespace

void launch_accept_relaxed(const RelaxedArgs& args, cudaStream_t stream) {
  with_float_type(args.values_type, [&](auto type) {
    accept_relaxed<decltype(type)><<<args.batch.size, kWarpSize, 0, stream>>>(args);
  });
  check_launch("accept_relaxed");
}

}  // namespace draftline
