// torch.ops.draftline.attend. It trusts the plan's items, which are on the device.
#include <torch/csrc/stable/library.h>

#include <optional>

#include "attention.h"
#include "torch_glue.h"

namespace draftline::attention {
namespace {

void attend(Tensor queries, Tensor keys, Tensor values, std::optional<Tensor> first_keys, Tensor last_keys,
            Tensor block_table, std::optional<Tensor> ancestors, Tensor items, Tensor counters,
            Tensor partials, Tensor out, double scale, int64_t tile_queries, int64_t short_segments,
            int64_t growth_shift, int64_t blocks, int64_t cluster, bool starts_early) {
  const TensorChecker call(queries);
  const Dim some = at_least(1);
  const ScalarType dtype = queries.scalar_type();
  Problem problem{};
  problem.queries = call.check<void>("queries", queries, kHalves, {some, some, some});
  const int64_t rows = queries.size(0), heads = queries.size(1);
  const int head_size = problem.head_size = check_range("the head size", queries.size(2), 8, kMaxHeadSize);
  if (head_size % 8) fail("the head size must be a multiple of 8, got ", head_size);
  if (tile_queries != kFewQueries && tile_queries != kManyQueries) {
    fail("tile_queries must be ", kFewQueries, " or ", kManyQueries, ", got ", tile_queries);
  }
  if (!(scale > 0)) fail("the scale must be positive, got ", scale);

  problem.is_fp8 = keys.scalar_type() == ScalarType::Float8_e4m3fn;
  if (problem.is_fp8 && head_size % 16) fail("an FP8 head must be a multiple of 16, got ", head_size);
  const ScalarType cached = problem.is_fp8 ? ScalarType::Float8_e4m3fn : dtype;
  problem.keys = call.check<void>("keys", keys, {cached}, {some, some, head_size});
  problem.kv_heads = keys.size(1);
  if (heads % problem.kv_heads) fail(heads, " query heads cannot share ", problem.kv_heads, " KV heads");
  problem.group = check_range("the query heads of a KV head", heads / problem.kv_heads, 1, tile_queries);
  check_range("the cache's positions times its heads", keys.size(0) * problem.kv_heads, 1);
  problem.cells = keys.size(0);
  problem.values = call.check<void>("values", values, {cached}, {keys.size(0), problem.kv_heads, head_size});
  if (first_keys) problem.first_keys = call.check<int32_t>("first_keys", *first_keys, kInt32, {rows});
  problem.last_keys = call.check<int32_t>("last_keys", last_keys, kInt32, {rows});
  problem.block_table = call.check<int32_t>("block_table", block_table, kInt32, {some, some});
  problem.table_width = block_table.size(1);
  if (ancestors) {
    problem.ancestors = call.check<int32_t>("ancestors", *ancestors, kInt32, {some, some});
    problem.path_length = ancestors->size(1);
  }
  problem.items = call.check<Item>("items", items, kInt32, {some, sizeof(Item) / sizeof(int32_t)});
  problem.counters = call.check<Counters>("counters", counters, kInt32, {at_least(3 + problem.kv_heads)});
  problem.partials = call.check<float>("partials", partials, kFloat32,
                                       {some, heads, padded_head_size(head_size) + kPartialExtra});
  problem.out = call.check<void>("out", out, {dtype}, {rows, heads, head_size});
  problem.scale = static_cast<float>(scale);
  problem.type = float_type(queries);
  problem.short_segments = check_range("short_segments", short_segments, 0);
  problem.growth_shift = check_range("growth_shift", growth_shift, 0, 30);
  problem.group_inverse = ((1 << 16) + problem.group - 1) / problem.group;
  problem.blocks = check_range("blocks", blocks, 1, items.size(0));
  problem.cluster = check_range("cluster", cluster, 0, tile_queries == kFewQueries ? kMaxCluster : 0);
  if (cluster && blocks % cluster) fail(blocks, " blocks are not whole clusters of ", cluster);
  problem.starts_early = starts_early;
  const DeviceScope scope(call.device());
  launch(problem, tile_queries, scope.stream());
}

int64_t attention_clusters(Tensor queries, int64_t cluster) {
  const Dim some = at_least(1);
  TensorChecker(queries).check<void>("queries", queries, kFloats, {some, some, some});
  const DeviceScope scope(queries.get_device_index());
  return resident_clusters(queries.size(2), check_range("cluster", cluster, 1, kMaxCluster));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(draftline, library) {
  library.def(
      "attend(Tensor queries, Tensor keys, Tensor values, Tensor? first_keys, Tensor last_keys, "
      "Tensor block_table, Tensor? ancestors, Tensor items, Tensor(a!) counters, Tensor(b!) partials, "
      "Tensor(c!) out, float scale, int tile_queries, int short_segments, int growth_shift, int blocks, "
      "int cluster, bool starts_early) -> ()");
  library.def("attention_clusters(Tensor queries, int cluster) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) {
  library.impl("attend", TORCH_BOX(&attend));
  library.impl("attention_clusters", TORCH_BOX(&attention_clusters));
}

}  // namespace draftline::attention
