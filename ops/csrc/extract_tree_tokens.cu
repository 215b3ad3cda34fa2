// Writes one level of a static draft tree.
#include "common.cuh"

namespace draftline {
namespace {

constexpr int kThreads = 64;

// One block per request, one thread per parent. Whatever a bad table would put out of range is skipped.
__global__ void extract_tree_tokens(TreeArgs args) {
  const int64_t request = blockIdx.x;
  int64_t* tree_tokens = args.tree_tokens + request * args.num_columns;
  for (int64_t parent = threadIdx.x; parent < args.num_parents; parent += blockDim.x) {
    int64_t column = *args.first_column;
    for (int64_t earlier = 0; earlier < parent; ++earlier) column += args.top_k[earlier];
    const int source = args.gather[parent];
    const int num_children = args.top_k[parent];
    if (source < 0 || source >= args.num_sources || num_children > args.max_top_k) continue;
    if (column < 0 || column + num_children > args.num_columns) continue;

    const int64_t* children = args.new_tokens + (request * args.num_sources + source) * args.max_top_k;
    for (int rank = 0; rank < num_children; ++rank) tree_tokens[column + rank] = children[rank];
  }
}

}  // namespace

void launch_extract_tree_tokens(const TreeArgs& args, cudaStream_t stream) {
  extract_tree_tokens<<<args.batch_size, kThreads, 0, stream>>>(args);
  check_launch("extract_tree_tokens");
}

}  // namespace draftline
