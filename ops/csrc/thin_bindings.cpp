// torch.ops.draftline.thin_*: one op per epilogue, whose arguments are those of its Triton twin.
#include <torch/csrc/stable/library.h>

#include <optional>

#include "thin_product.h"
#include "torch_glue.h"

namespace draftline {
namespace {

using Optional = std::optional<Tensor>;
const Dtypes kHalves = {ScalarType::Half, ScalarType::BFloat16};
const Dtypes kFloat32 = {ScalarType::Float};

class Call : public TensorChecker {
 public:
  Call(const Tensor& x, const Tensor& weight, const Optional& bias, ThinTile tile)
      : TensorChecker(x),
        rows(check_range("rows of x", x.size(0), 1, kThinMaxRows)),
        columns(weight.size(0)),
        dtype(x.scalar_type()) {
    const int depth = check_range("the depth of x", x.size(1), kThinDepthStep);
    check_range("warps", tile.warps, 1, kThinMaxWarps);
    check_range("the tile's depth", tile.depth, kThinDepthStep);
    if (depth % kThinDepthStep || tile.depth % kThinDepthStep || columns % 2) {
      fail("depths must be multiples of ", kThinDepthStep, ", and the weight's rows even in number");
    }
    product_.x = check<void>("x", x, kHalves, {rows, depth});
    product_.weight = check<void>("weight", weight, {dtype}, {at_least(2), depth});
    product_.bias = optional<float>("bias", bias, kFloat32, {columns});
    product_.mean_per_square = static_cast<float>(1.0 / (0x1p24 * depth));
    product_.type = float_type(x);
    product_.rows = rows, product_.columns = columns, product_.depth = depth, product_.tile = tile;
  }

  template <typename T>
  T* optional(const char* name, const Optional& tensor, Dtypes dtypes, Shape shape) const {
    return tensor ? check<T>(name, *tensor, dtypes, shape) : nullptr;
  }

  void run(const ThinOutput& output, const Optional& squares = {}, double eps = 0) {
    product_.squares = optional<int64_t>("squares", squares, kInt64, {rows});
    product_.eps = static_cast<float>(eps);
    const DeviceScope scope(device());
    launch_thin_product(product_, output, scope.stream());
  }

  const int rows, columns;
  const ScalarType dtype;

 private:
  ThinProduct product_{};
};

#define PRODUCT_SCHEMA "(Tensor x, Tensor weight, Tensor? bias, int warps, int depth, int stages, "
#define PRODUCT_ARGUMENTS Tensor x, Tensor weight, Optional bias, int64_t warps, int64_t depth, int64_t stages
#define PRODUCT \
  x, weight, bias, { int(warps), int(depth), int(stages) }

void linear(PRODUCT_ARGUMENTS, Optional squares, double eps, Tensor out) {
  Call call(PRODUCT);
  void* data = call.check<void>("out", out, {call.dtype, ScalarType::Float}, {call.rows, call.columns});
  call.run(PlainOutput{data, out.scalar_type() == ScalarType::Float}, squares, eps);
}

void gated(PRODUCT_ARGUMENTS, Optional squares, double eps, Tensor out) {
  Call call(PRODUCT);
  call.run(GatedOutput{call.check<void>("out", out, {call.dtype}, {call.rows, call.columns / 2})}, squares,
           eps);
}

void add_projection(PRODUCT_ARGUMENTS, Optional old_residual, Optional gain, Tensor residual, Tensor values,
                    Tensor squares, Tensor zeros) {
  Call call(PRODUCT);
  call.run(ResidualOutput{
      call.optional<float>("old_residual", old_residual, kFloat32, {call.rows, call.columns}),
      call.optional<float>("gain", gain, kFloat32, {call.columns}),
      call.check<float>("residual", residual, kFloat32, {call.rows, call.columns}),
      call.check<void>("values", values, {call.dtype}, {call.rows, call.columns}),
      call.check<int64_t>("squares", squares, kInt64, {call.rows}),
      call.check<int64_t>("zeros", zeros, kInt64, {call.rows}),
  });
}

void project_qkv(PRODUCT_ARGUMENTS, Optional squares, double eps, Tensor slots, Tensor positions,
                 Tensor rope_rows, Tensor rope_table, Tensor block_table, int64_t blocks, Tensor queries,
                 Tensor keys, Tensor values, int64_t kv_size, int64_t head_size) {
  Call call(PRODUCT);
  check_range("head_size", head_size, 2);
  const int64_t kv_heads = kv_size / head_size, heads = call.columns / head_size - 2 * kv_heads;
  const AttentionOutput output{
      call.check<int32_t>("slots", slots, kInt32, {call.rows}),
      call.check<int32_t>("positions", positions, kInt32, {call.rows}),
      call.check<int32_t>("rope_rows", rope_rows, kInt32, {call.rows}),
      call.check<float>("rope_table", rope_table, kFloat32, {at_least(1), head_size}),
      call.check<int32_t>("block_table", block_table, kInt32, {at_least(1), blocks}),
      int(blocks),
      int(head_size),
      int(kv_size),
      call.check<void>("queries", queries, {call.dtype}, {call.rows, heads, head_size}),
      call.check<void>("keys", keys, {call.dtype}, {at_least(1), kv_heads, head_size}),
      call.check<void>("values", values, {call.dtype}, {at_least(1), kv_heads, head_size}),
  };
  call.run(output, squares, eps);
}

}  // namespace

STABLE_TORCH_LIBRARY(draftline, library) {
  library.def("thin_linear" PRODUCT_SCHEMA "Tensor? squares, float eps, Tensor(a!) out) -> ()");
  library.def("thin_gated" PRODUCT_SCHEMA "Tensor? squares, float eps, Tensor(a!) out) -> ()");
  library.def(
      "thin_add_projection" PRODUCT_SCHEMA
      "Tensor? old_residual, Tensor? gain, Tensor(a!) residual, Tensor(b!) values, Tensor(c!) squares, "
      "Tensor(d!) zeros) -> ()");
  library.def(
      "thin_project_qkv" PRODUCT_SCHEMA
      "Tensor? squares, float eps, Tensor slots, Tensor positions, Tensor rope_rows, Tensor rope_table, "
      "Tensor block_table, int blocks, Tensor(a!) queries, Tensor(b!) keys, Tensor(c!) values, "
      "int kv_size, int head_size) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) {
  library.impl("thin_linear", TORCH_BOX(&linear));
  library.impl("thin_gated", TORCH_BOX(&gated));
  library.impl("thin_add_projection", TORCH_BOX(&add_projection));
  library.impl("thin_project_qkv", TORCH_BOX(&project_qkv));
}

}  // namespace draftline
