// Paged attention on Hopper. draftline/kernels/gpu/attention describes the order of its sums, and plans it.
#pragma once

#include "kernels.h"

namespace draftline::attention {

constexpr int kSpan = 128;
constexpr int kFewQueries = 32;
constexpr int kManyQueries = 128;
constexpr int kMaxHeadSize = 128;
constexpr int kMaxCluster = 16;
constexpr int kPartialExtra = 8;

constexpr int padded_head_size(int head_size) { return head_size <= 64 ? 64 : 128; }

// Some rows of one sequence, and the keys from the start of a segment on. It is done once for each KV head.
struct alignas(16) Item {
  int row, rows, slot, segment, last_key;
  int root;  // Where the run starts. Keys after it follow the path of `node`, unless that is 0.
  int node;
  int part;  // Its rows' results are folded from `parts` partial ones, of which it gives this one.
  int tile, tile_row, tile_rows, parts, tile_items;
  int first_partial;  // The tile's lie as [row][head][part], from this many times all heads on.
  int kv_head;        // Filled in by the block that takes the item.
  int first_key;      // Under a window. Keys before it may be gone from the cache.
};

struct Counters {
  int items;
  unsigned handed_out;
  int is_clustered;  // Whether each cluster has one tile and KV head, and each of its blocks an item at most.
  unsigned finished[1];  // By tile and KV head.
};

struct Problem {
  const void *queries, *keys, *values;
  const int32_t* first_keys;  // By row. Only a window has them.
  const int32_t *last_keys, *block_table;
  const int32_t* ancestors;  // Optional.
  const Item* items;
  Counters* counters;
  float* partials;
  void* out;
  float scale;     // Of scores, to powers of two.
  FloatType type;  // Of queries and results, and of a cache that is not FP8.
  int cells, kv_heads, group, head_size, table_width, path_length;
  int group_inverse;  // 2^16 / group, rounded up.
  int short_segments, growth_shift;
  int blocks, cluster;  // The latter is 0 for none.
  bool starts_early;    // Whether the items, and the keys before their roots, are older than the last kernel.
  bool is_fp8;
};

// How many clusters of the kernel for few queries run at once on the current GPU.
int resident_clusters(int head_size, int cluster);

void launch(const Problem& problem, int tile_queries, cudaStream_t stream);

}  // namespace draftline::attention
