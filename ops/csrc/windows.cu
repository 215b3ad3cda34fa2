// The two ops on per-request windows: sliding consumed rows in, and packing the drafter's input from them.
#include <algorithm>

#include "common.cuh"

namespace draftline {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMaxColumnBlocks = 32;

// Calls `body` with the widest unit that can move rows between `a` and `b`. Window addresses are device
// values, so only the kernel can choose.
template <typename Body>
__device__ void with_copy_unit(const void* a, const void* b, int64_t row_bytes, Body body) {
  if ((reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b) | row_bytes) % kVectorBytes == 0) {
    body(uint4{});
  } else {
    body(uint16_t{});
  }
}

// A negative length counts as 0, which keeps offsets rising.
__device__ int64_t length_of(const WindowArgs& args, int request) { return max(args.seq_lens[request], 0); }

// Every lane must call.
__device__ int64_t first_row_of(const WindowArgs& args, int request) {
  int64_t rows = 0;
  for (int i = threadIdx.x % kWarpSize; i < request; i += kWarpSize) rows += length_of(args, i);
  return warp_reduce(rows, [](int64_t a, int64_t b) { return a + b; });
}

// One thread owns a whole column and walks it oldest first, so it reads each cell before overwriting it.
template <typename Unit>
__device__ void slide_column(Unit* window, int window_size, const Unit* rows, int64_t count, int64_t stride) {
  for (int i = 0; i < window_size; ++i) {
    const int64_t source = i + count;
    window[i * stride] =
        source < window_size ? window[source * stride] : rows[(source - window_size) * stride];
  }
}

// Grid: (request, group of columns).
__global__ void update_windows(WindowArgs args) {
  const int request = blockIdx.x;
  const int window_size = args.batch.num_drafts;
  const int64_t first_row = first_row_of(args, request);
  const int64_t length = length_of(args, request);
  const int64_t count = request < args.batch.num_context ? length : args.counts[request];
  auto* token_window = reinterpret_cast<int32_t*>(args.token_addresses[request]);
  auto* hidden_window = reinterpret_cast<char*>(args.hidden_addresses[request]);
  if (count <= 0 || count > length || first_row + length > args.num_rows) return;
  if (token_window == nullptr || hidden_window == nullptr) return;

  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const char* rows = args.hidden + first_row * args.row_bytes;
  with_copy_unit(hidden_window, rows, args.row_bytes, [&](auto unit) {
    using Unit = decltype(unit);
    const int64_t num_columns = args.row_bytes / sizeof(Unit);
    for (int64_t column = thread; column < num_columns; column += gridDim.y * blockDim.x) {
      slide_column(reinterpret_cast<Unit*>(hidden_window) + column, window_size,
                   reinterpret_cast<const Unit*>(rows) + column, count, num_columns);
    }
  });
  if (thread == 0) slide_column(token_window, window_size, args.input_ids + first_row, count, 1);
}

struct RowOwner {
  int request;  // -1 for a row past the last request.
  int64_t position;
};

// Every lane must call. The warp takes running sums of the lengths, 32 requests at a time.
__device__ RowOwner find_owner(const WindowArgs& args, int64_t row) {
  const int lane = threadIdx.x % kWarpSize;
  int64_t rows_before = 0;
  for (int first = 0; first < args.batch.size; first += kWarpSize) {
    const int64_t length = first + lane < args.batch.size ? length_of(args, first + lane) : 0;
    int64_t end = length;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += earlier;
    }
    end += rows_before;
    if (const unsigned ending_later = __ballot_sync(kAllLanes, row < end)) {
      const int owner = __ffs(ending_later) - 1;
      return {first + owner, row - __shfl_sync(kAllLanes, end - length, owner)};
    }
    rows_before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  return {-1, 0};
}

__device__ void write_row(const DrafterInputArgs& args, int64_t row, int32_t token, const char* hidden) {
  const WindowArgs& windows = args.windows;
  if (row < 0 || row >= windows.num_rows - windows.batch.num_generation()) return;
  if (threadIdx.x == 0) args.out_ids[row] = token;
  char* out = args.out_hidden + row * windows.row_bytes;
  with_copy_unit(out, hidden, windows.row_bytes, [&](auto unit) {
    using Unit = decltype(unit);
    const int64_t num_columns = windows.row_bytes / sizeof(Unit);
    for (int64_t column = threadIdx.x; column < num_columns; column += blockDim.x) {
      reinterpret_cast<Unit*>(out)[column] = reinterpret_cast<const Unit*>(hidden)[column];
    }
  });
}

// One block per input row, so a long prompt spreads over the whole GPU.
__global__ void prepare_drafter_inputs(DrafterInputArgs args) {
  const WindowArgs& windows = args.windows;
  const Batch batch = windows.batch;
  const int64_t row = blockIdx.x;
  const auto [request, position] = find_owner(windows, row);
  if (request < 0) return;
  const int32_t* accepted = args.accepted + request * batch.width();

  if (request < batch.num_context) {
    const bool is_last = position + 1 == windows.seq_lens[request] || row + 1 == windows.num_rows;
    const int32_t token = is_last ? accepted[0] : windows.input_ids[row + 1];
    write_row(args, row, token, windows.hidden + row * windows.row_bytes);
    return;
  }

  const auto* token_window = reinterpret_cast<const int32_t*>(windows.token_addresses[request]);
  const auto* hidden_window = reinterpret_cast<const char*>(windows.hidden_addresses[request]);
  if (position >= batch.num_drafts || token_window == nullptr || hidden_window == nullptr) return;
  const int newest = min(max(windows.counts[request], 1) - 1, batch.num_drafts);
  const int32_t token = position + 1 == batch.num_drafts ? accepted[newest] : token_window[position + 1];
  // Each generation request before this one gave one row fewer than it took.
  write_row(args, row - (request - batch.num_context), token, hidden_window + position * windows.row_bytes);
}

}  // namespace

void launch_update_windows(const WindowArgs& args, cudaStream_t stream) {
  const int64_t column_blocks = ceil_div(args.row_bytes, kThreads * kVectorBytes);
  const dim3 grid(args.batch.size, std::min(column_blocks, kMaxColumnBlocks));
  update_windows<<<grid, kThreads, 0, stream>>>(args);
  check_launch("update_windows");
}

void launch_prepare_drafter_inputs(const DrafterInputArgs& args, cudaStream_t stream) {
  prepare_drafter_inputs<<<args.windows.num_rows, kThreads, 0, stream>>>(args);
  check_launch("prepare_drafter_inputs");
}

}  // namespace draftline
