// torch.ops.draftline.thin_*, wide_* and packed_*: one op per epilogue, with the arguments of its Triton
// twin.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>

#include "product.h"
#include "torch_glue.h"

namespace draftline {
namespace {

using Optional = std::optional<Tensor>;

using Tile = std::variant<ThinTile, WideTile, PackedTile, WidePackedTile>;

Tile checked_tile(const Tensor&, const Tensor&, int64_t warps, int64_t depth, int64_t stages) {
  if (depth % kDepthStep) fail("the tile's depth must be a multiple of ", kDepthStep);
  return ThinTile{check_range("warps", warps, 1, kThinMaxWarps),
                  check_range("the tile's depth", depth, kDepthStep), check_range("stages", stages, 1)};
}

Tile checked_tile(const Tensor&, const Tensor&, int64_t rows, int64_t columns, int64_t depth, int64_t down,
                  int64_t across) {
  if (rows % 8 || columns % 16 || depth % kDepthStep) {
    fail("the tile's rows, columns and depth must be multiples of 8, 16 and ", kDepthStep);
  }
  const bool is_tall = rows > kWideMaxRows;
  return WideTile{check_range("the tile's rows", rows, 8, kTallMaxRows),
                  check_range("the tile's columns", columns, is_tall ? kTallMinColumns : 16,
                              is_tall ? kTallMaxColumns : 256),
                  check_range("the tile's depth", depth, kDepthStep), check_range("down", down, 1, 2),
                  check_range("across", across, 1, 2 / down)};
}

Tile checked_tile(const Tensor& x, const Tensor& weight, const Tensor& scales, int64_t bits, int64_t group,
                  int64_t rows, int64_t warps, int64_t depth, int64_t stages) {
  if (bits != 4 && bits != 8) fail("bits must be 4 or 8, got ", bits);
  if (group < x.size(1) && group != 128 && (group != 32 || bits != 4)) {
    fail("the group must be 128, the whole depth, or with 4 bits 32; got ", group);
  }
  if (depth * bits % kLineBits) fail("the tile's depth must be a multiple of ", kLineBits / bits);
  const bool is_wide = warps == kWidePackedWarps;
  if (is_wide ? rows % 16 : rows & (rows - 1)) {
    fail("the tile's rows must be a ", is_wide ? "multiple of 16" : "power of two");
  }
  if (is_wide && group == 32) fail("a tile of ", warps, " warps takes no groups of 32");
  const bool has_zeros = bits == 4 && scales.dim() == 3 && scales.size(2) == 2;
  const int64_t groups = (x.size(1) - 1) / check_range("group", group, 32) + 1;
  const PackedTile tile{check_range("the tile's rows", rows, is_wide ? kWidePackedMinRows : 8,
                                    is_wide ? kWidePackedMaxRows : 128),
                        is_wide ? kWidePackedWarps : check_range("warps", warps, 1, kPackedMaxWarps),
                        check_range("the tile's depth", depth, 128, 4096),
                        check_range("stages", stages, 2),
                        TensorChecker(x).check<void>("scales", scales, {x.scalar_type()},
                                                     {groups, weight.size(0), 1 + has_zeros}),
                        int(bits),
                        int(group),
                        has_zeros};
  return is_wide ? Tile{WidePackedTile{tile}} : Tile{tile};
}

class Call : public TensorChecker {
 public:
  Call(const Tensor& x, const Tensor& weight, const Optional& bias, const Optional& addend, Tile tile)
      : TensorChecker(x),
        rows(check_range("rows of x", x.size(0), 1)),
        columns(weight.size(0)),
        dtype(x.scalar_type()),
        tile_(tile) {
    const int depth = check_range("the depth of x", x.size(1), kDepthStep);
    if (std::holds_alternative<ThinTile>(tile)) {
      check_range("rows of x", rows, 1, kThinMaxRows);
    } else if (columns % 16) {
      fail("for this tile the weight's rows must be a multiple of 16, got ", columns);
    }
    if (depth % kDepthStep || columns % 2) {
      fail("the depth must be a multiple of ", kDepthStep, ", and the weight's rows even in number");
    }
    product_.x = check<void>("x", x, kHalves, {rows, depth});
    const PackedTile* packed = std::get_if<PackedTile>(&tile);
    if (packed || (packed = std::get_if<WidePackedTile>(&tile))) {
      const int64_t lines = (int64_t{depth} * packed->bits - 1) / kLineBits + 1;
      product_.weight = check<void>("weight", weight, kInt32, {at_least(16), lines * kLineBits / 32});
    } else {
      product_.weight = check<void>("weight", weight, {dtype}, {at_least(2), depth});
    }
    product_.addend = optional<float>("addend", addend, kFloat32, {rows, columns});
    product_.bias = optional<float>("bias", bias, kFloat32, {columns});
    product_.mean_per_square = static_cast<float>(1.0 / (0x1p24 * depth));
    product_.type = float_type(x);
    product_.rows = rows, product_.columns = columns, product_.depth = depth;
  }

  bool is_wide() const {
    return std::holds_alternative<WideTile>(tile_) || std::holds_alternative<WidePackedTile>(tile_);
  }

  template <typename T>
  T* optional(const char* name, const Optional& tensor, Dtypes dtypes, Shape shape) const {
    return tensor ? check<T>(name, *tensor, dtypes, shape) : nullptr;
  }

  void run(const ProductOutput& output, const Optional& squares = {}, double eps = 0) {
    product_.squares = optional<int64_t>("squares", squares, kInt64, {rows});
    product_.eps = static_cast<float>(eps);
    const DeviceScope scope(device());
    std::visit([&](auto tile) { launch_product(product_, tile, output, scope.stream()); }, tile_);
  }

  const int rows, columns;
  const ScalarType dtype;

 private:
  const Tile tile_;
  Product product_{};
};

// `Sizes` are the tile's, whose number picks the kernel.
template <typename... Sizes>
struct Ops {
  static void linear(Tensor x, Tensor weight, Optional bias, Optional addend, Sizes... tile, Optional squares,
                     double eps, Tensor out) {
    Call call(x, weight, bias, addend, checked_tile(x, weight, tile...));
    void* data = call.check<void>("out", out, {call.dtype, ScalarType::Float}, {call.rows, call.columns});
    call.run(PlainOutput{data, out.scalar_type() == ScalarType::Float}, squares, eps);
  }

  static void gated(Tensor x, Tensor weight, Optional bias, Optional addend, Sizes... tile, Optional squares,
                    double eps, Tensor out, bool is_gelu) {
    Call call(x, weight, bias, addend, checked_tile(x, weight, tile...));
    void* data = call.check<void>("out", out, {call.dtype}, {call.rows, call.columns / 2});
    if (is_gelu) return call.run(GatedOutput<true>{data}, squares, eps);
    call.run(GatedOutput<false>{data}, squares, eps);
  }

  static void add_projection(Tensor x, Tensor weight, Optional bias, Optional addend, Sizes... tile,
                             Optional old_residual, Optional gain, Tensor residual, Tensor values,
                             Tensor squares, Tensor zeros) {
    Call call(x, weight, bias, addend, checked_tile(x, weight, tile...));
    call.run(ResidualOutput{
        call.optional<float>("old_residual", old_residual, kFloat32, {call.rows, call.columns}),
        call.optional<float>("gain", gain, kFloat32, {call.columns}),
        call.check<float>("residual", residual, kFloat32, {call.rows, call.columns}),
        call.check<void>("values", values, {call.dtype}, {call.rows, call.columns}),
        call.check<int64_t>("squares", squares, kInt64, {call.rows}),
        call.check<int64_t>("zeros", zeros, kInt64, {call.rows}),
    });
  }

  static void project_qkv(Tensor x, Tensor weight, Optional bias, Optional addend, Sizes... tile,
                          Optional squares, double eps, Tensor slots, Tensor positions, Tensor rope_rows,
                          Tensor rope_table, Tensor block_table, int64_t blocks, Tensor queries, Tensor keys,
                          Tensor values, int64_t kv_size, int64_t head_size) {
    Call call(x, weight, bias, addend, checked_tile(x, weight, tile...));
    check_range("head_size", head_size, 2);
    if (head_size % (call.is_wide() ? 4 : 2))
      fail("head_size must be even, and for a wide tile a multiple of 4");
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

  static void implement(torch::stable::detail::StableLibrary& library, const std::string& prefix) {
    library.impl((prefix + "_linear").c_str(), TORCH_BOX(&linear));
    library.impl((prefix + "_gated").c_str(), TORCH_BOX(&gated));
    library.impl((prefix + "_add_projection").c_str(), TORCH_BOX(&add_projection));
    library.impl((prefix + "_project_qkv").c_str(), TORCH_BOX(&project_qkv));
  }
};

void define(torch::stable::detail::StableLibrary& library, const std::string& prefix,
            const std::string& tile) {
  const auto op = [&](const char* name, const char* rest) {
    library.def((prefix + name + "(Tensor x, Tensor weight, Tensor? bias, Tensor? addend, " + tile + ", " +
                 rest + ") -> ()")
                    .c_str());
  };
  op("_linear", "Tensor? squares, float eps, Tensor(a!) out");
  op("_gated", "Tensor? squares, float eps, Tensor(a!) out, bool is_gelu");
  op("_add_projection",
     "Tensor? old_residual, Tensor? gain, Tensor(a!) residual, Tensor(b!) values, Tensor(c!) squares, "
     "Tensor(d!) zeros");
  op("_project_qkv",
     "Tensor? squares, float eps, Tensor slots, Tensor positions, Tensor rope_rows, Tensor rope_table, "
     "Tensor block_table, int blocks, Tensor(a!) queries, Tensor(b!) keys, Tensor(c!) values, "
     "int kv_size, int head_size");
}

}  // namespace

STABLE_TORCH_LIBRARY(draftline, library) {
  define(library, "thin", "int warps, int depth, int stages");
  define(library, "wide", "int rows, int columns, int depth, int down, int across");
  const std::string packed = "Tensor scales, int bits, int group, int rows, int warps, int depth, int stages";
  define(library, "packed", packed);
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) {
  Ops<int64_t, int64_t, int64_t>::implement(library, "thin");
  Ops<int64_t, int64_t, int64_t, int64_t, int64_t>::implement(library, "wide");
  Ops<Tensor, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>::implement(library, "packed");
}

}  // namespace draftline
