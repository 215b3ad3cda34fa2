// The kernels' launchers. They know nothing of PyTorch, which keeps the .cu files quick to compile.
// Each takes checked arguments and a non-empty batch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace draftline {

enum class FloatType { kFloat16, kBFloat16, kFloat32 };

// Context requests come first, then generation requests with num_drafts drafts each.
struct Batch {
  int num_drafts;
  int size;
  int num_context;

  __host__ __device__ int num_generation() const { return size - num_context; }
  __host__ __device__ int64_t width() const { return int64_t{num_drafts} + 1; }
  __host__ __device__ int64_t num_logit_rows() const { return num_context + num_generation() * width(); }
};

struct GreedyArgs {
  Batch batch;
  const void* logits;
  FloatType logits_type;
  int vocab_size;
  int64_t row_stride;
  const int32_t* draft_tokens;
  int32_t* target_tokens;
  int32_t* accepted;
  int32_t* counts;
};

struct RelaxedArgs {
  Batch batch;
  const void* slot_ids;
  bool slot_ids_are_int64;
  const void* top_values;
  FloatType values_type;
  const int64_t* top_ids;
  int top_k;
  const int32_t* draft_tokens;
  float* slot_deltas;
  int64_t num_slots;
  float thinking_delta;
  int64_t begin_thinking;
  int64_t end_thinking;
  int32_t* accepted;
  int32_t* counts;
};

// The target's packed rows and each request's window. Hidden rows are only moved, so they are bytes here.
struct WindowArgs {
  Batch batch;
  const int32_t* input_ids;
  const int32_t* seq_lens;
  const char* hidden;
  int64_t num_rows;
  int64_t row_bytes;
  const int64_t* hidden_addresses;
  const int64_t* token_addresses;
  const int32_t* counts;
};

struct DrafterInputArgs {
  WindowArgs windows;
  const int32_t* accepted;
  int32_t* out_ids;
  char* out_hidden;
};

struct TreeArgs {
  int batch_size;
  const int64_t* new_tokens;
  int num_sources;
  int max_top_k;
  const int32_t* gather;
  const int32_t* top_k;
  int64_t num_parents;
  const int32_t* first_column;
  int64_t* tree_tokens;
  int num_columns;
};

// The number of 64-bit words of scratch space that launch_accept_greedy needs; they need no clearing.
int64_t accept_greedy_scratch_words(const GreedyArgs& args);
void launch_accept_greedy(const GreedyArgs& args, uint64_t* scratch, cudaStream_t stream);
void launch_accept_relaxed(const RelaxedArgs& args, cudaStream_t stream);
void launch_update_windows(const WindowArgs& args, cudaStream_t stream);
void launch_prepare_drafter_inputs(const DrafterInputArgs& args, cudaStream_t stream);
void launch_extract_tree_tokens(const TreeArgs& args, cudaStream_t stream);

}  // namespace draftline
