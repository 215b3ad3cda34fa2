// The CUDA side of torch.ops.trtllm, on PyTorch's stable ABI. draftline_ops/registration.py has the schemas.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <optional>
#include <tuple>

#include "checks.h"
#include "kernels.h"
#include "torch_glue.h"

namespace draftline {
namespace {

using TensorPair = std::tuple<Tensor, Tensor>;

TensorPair accept_greedy(const Tensor& logits, const Tensor& draft_tokens, const Tensor& target_tokens,
                         int64_t num_drafts, int64_t batch_size, int64_t num_context, int64_t vocab_size) {
  const TensorChecker tensors(logits);
  const Batch batch = check_batch(num_drafts, batch_size, num_context);
  const int64_t num_rows = batch.num_logit_rows();
  GreedyArgs args{batch};
  args.vocab_size = check_range("vocabSize", vocab_size, 1);
  args.logits = tensors.check<void>("logits", logits, kFloats, {num_rows, vocab_size}, /*strided_rows=*/true);
  args.logits_type = float_type(logits);
  args.row_stride = logits.stride(0);
  args.draft_tokens =
      tensors.check<int32_t>("draftTokens", draft_tokens, kInt32, {batch.num_generation() * num_drafts});
  args.target_tokens = tensors.check<int32_t>("targetTokens", target_tokens, kInt32, {at_least(num_rows)});

  const DeviceScope scope(tensors.device());
  const Tensor accepted = torch::stable::new_empty(target_tokens, {batch_size, batch.width()});
  const Tensor counts = torch::stable::new_empty(target_tokens, {batch_size});
  if (batch_size == 0) return {accepted, counts};
  args.accepted = static_cast<int32_t*>(accepted.data_ptr());
  args.counts = static_cast<int32_t*>(counts.data_ptr());
  // PyTorch's allocator reuses memory in stream order, so the scratch may be freed right after the launch.
  std::optional<Tensor> scratch;
  if (const int64_t words = accept_greedy_scratch_words(args)) {
    scratch = torch::stable::new_empty(target_tokens, {words}, ScalarType::Long);
  }
  launch_accept_greedy(args, scratch ? static_cast<uint64_t*>(scratch->data_ptr()) : nullptr, scope.stream());
  return {accepted, counts};
}

TensorPair accept_relaxed(const Tensor& slot_ids, const Tensor& top_values, const Tensor& top_ids,
                          const Tensor& draft_tokens, const Tensor& slot_deltas, const Tensor& counts,
                          const Tensor& accepted, int64_t num_drafts, int64_t batch_size, int64_t num_context,
                          int64_t top_k, double thinking_delta, int64_t begin_thinking,
                          int64_t end_thinking) {
  const TensorChecker tensors(slot_ids);
  const Batch batch = check_batch(num_drafts, batch_size, num_context);
  const int64_t num_generation = batch.num_generation();
  RelaxedArgs args{batch};
  args.top_k = check_range("relaxedTopK", top_k, 1);
  args.slot_ids = tensors.check<void>("reqSlotIds", slot_ids, {ScalarType::Int, ScalarType::Long},
                                      {at_least(batch_size)});
  args.slot_ids_are_int64 = slot_ids.scalar_type() == ScalarType::Long;
  args.top_values =
      tensors.check<void>("topKValue", top_values, kFloats, {num_generation, batch.width(), top_k});
  args.values_type = float_type(top_values);
  args.top_ids =
      tensors.check<int64_t>("topKIndices", top_ids, kInt64, {num_generation, batch.width(), top_k});
  args.draft_tokens =
      tensors.check<int32_t>("draftTokens", draft_tokens, kInt32, {num_generation, num_drafts});
  args.slot_deltas = tensors.check<float>("mtpRelaxedDelta", slot_deltas, kFloat32, {at_least(0)});
  args.num_slots = slot_deltas.numel();
  args.counts = tensors.check<int32_t>("numAcceptedTokens", counts, kInt32, {batch_size});
  args.accepted = tensors.check<int32_t>("acceptedTokens", accepted, kInt32, {batch_size, batch.width()});
  args.thinking_delta = static_cast<float>(thinking_delta);
  args.begin_thinking = begin_thinking;
  args.end_thinking = end_thinking;

  const DeviceScope scope(tensors.device());
  if (batch_size > 0) launch_accept_relaxed(args, scope.stream());
  return {accepted, counts};
}

WindowArgs check_windows(const TensorChecker& tensors, Batch batch, const Tensor& input_ids,
                         const Tensor& seq_lens, const Tensor& hidden_addresses,
                         const Tensor& token_addresses, const Tensor& counts, const char* hidden_name,
                         const Tensor& hidden, int64_t hidden_size) {
  WindowArgs args{batch};
  args.input_ids = tensors.check<int32_t>("inputIds", input_ids, kInt32, {at_least(batch.size)});
  args.num_rows = input_ids.numel();
  args.seq_lens = tensors.check<int32_t>("seqLens", seq_lens, kInt32, {batch.size});
  args.hidden_addresses =
      tensors.check<int64_t>("mtpPastHiddenStatesPtrs", hidden_addresses, kInt64, {at_least(batch.size)});
  args.token_addresses =
      tensors.check<int64_t>("mtpPastTokensPtrs", token_addresses, kInt64, {at_least(batch.size)});
  args.counts = tensors.check<int32_t>("numAcceptedTokens", counts, kInt32, {batch.size});
  check_range("hiddenSize", hidden_size, 1);
  args.hidden = tensors.check<char>(hidden_name, hidden, kFloats, {args.num_rows, hidden_size});
  args.row_bytes = hidden_size * hidden.element_size();
  return args;
}

TensorPair update_windows(const Tensor& input_ids, const Tensor& seq_lens, const Tensor& hidden,
                          const Tensor& hidden_addresses, const Tensor& token_addresses, const Tensor& counts,
                          int64_t window_size, int64_t batch_size, int64_t num_context, int64_t hidden_size) {
  const TensorChecker tensors(input_ids);
  const Batch batch = check_batch(window_size, batch_size, num_context);
  const WindowArgs args =
      check_windows(tensors, batch, input_ids, seq_lens, hidden_addresses, token_addresses, counts,
                    "targetModelHiddenStates", hidden, hidden_size);

  const DeviceScope scope(tensors.device());
  if (batch_size > 0 && window_size > 0) launch_update_windows(args, scope.stream());
  return {hidden_addresses, token_addresses};
}

TensorPair prepare_drafter_inputs(const Tensor& input_ids, const Tensor& seq_lens,
                                  const Tensor& hidden_addresses, const Tensor& token_addresses,
                                  const Tensor& hidden, const Tensor& accepted, const Tensor& counts,
                                  const Tensor& out_ids, const Tensor& out_hidden, int64_t window_size,
                                  int64_t batch_size, int64_t num_context, int64_t hidden_size) {
  const TensorChecker tensors(input_ids);
  const Batch batch = check_batch(window_size, batch_size, num_context);
  DrafterInputArgs args{check_windows(tensors, batch, input_ids, seq_lens, hidden_addresses, token_addresses,
                                      counts, "hiddenStates", hidden, hidden_size)};
  const Dim num_out = at_least(args.windows.num_rows - batch.num_generation());
  args.accepted = tensors.check<int32_t>("acceptedTokens", accepted, kInt32, {batch_size, batch.width()});
  args.out_ids = tensors.check<int32_t>("returnInputIds", out_ids, kInt32, {num_out});
  args.out_hidden =
      tensors.check<char>("returnHiddenStates", out_hidden, {hidden.scalar_type()}, {num_out, hidden_size});

  const DeviceScope scope(tensors.device());
  if (batch_size > 0) launch_prepare_drafter_inputs(args, scope.stream());
  return {out_ids, out_hidden};
}

void extract_tree_tokens(const Tensor& new_tokens, const Tensor& tree_tokens, const Tensor& gather,
                         const Tensor& top_k, const Tensor& cumsum, int64_t step, int64_t batch_size,
                         int64_t tree_depth, int64_t tree_size, int64_t max_top_k) {
  const TensorChecker tensors(new_tokens);
  TreeArgs args{check_range("batchSize", batch_size, 0)};
  check_range("maxDraftLen", tree_depth, 1);
  check_range("curDraftIdx", step, 0, tree_depth - 1);
  args.num_columns = check_range("maxTotalDraftTokens", tree_size, 1) + 1;
  args.max_top_k = check_range("maxTopK", max_top_k, 1);
  args.num_sources = step == 0 ? 1 : args.num_columns;
  args.new_tokens =
      tensors.check<int64_t>("newDraftTokens", new_tokens, kInt64, {batch_size, args.num_sources, max_top_k});
  args.tree_tokens = tensors.check<int64_t>("draftTokensBuffer", tree_tokens, kInt64,
                                            {at_least(batch_size), args.num_columns});
  args.gather = tensors.check<int32_t>("tokensGatherIdxForDrafterModel", gather, kInt32, {at_least(1)});
  args.num_parents = gather.numel();
  args.top_k = tensors.check<int32_t>("topKList", top_k, kInt32, {args.num_parents});
  args.first_column =
      tensors.check<int32_t>("draftTokensIndicesCumsum", cumsum, kInt32, {tree_depth + 1}) + step;

  const DeviceScope scope(tensors.device());
  if (batch_size > 0) launch_extract_tree_tokens(args, scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(trtllm, CUDA, library) {
  library.impl("mtp_sampling_and_accepted_draft_tokens_op", TORCH_BOX(&accept_greedy));
  library.impl("mtp_relaxed_acceptance_op", TORCH_BOX(&accept_relaxed));
  library.impl("mtp_update_hidden_states_op", TORCH_BOX(&update_windows));
  library.impl("mtp_prepare_drafter_inputs_op", TORCH_BOX(&prepare_drafter_inputs));
  library.impl("extract_real_draft_tokens_op", TORCH_BOX(&extract_tree_tokens));
}

}  // namespace draftline
