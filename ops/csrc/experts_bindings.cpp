// torch.ops.draftline.experts_product. It trusts `sizes` and `members`, which are on the device.
#include <torch/csrc/stable/library.h>

#include <optional>

#include "experts.h"
#include "torch_glue.h"

namespace draftline::experts {
namespace {

using Optional = std::optional<Tensor>;

void check_tile(const PackedTile& tile) {
  if (tile.depth * tile.bits % kLineBits)
    fail("the tile's depth must be a multiple of ", kLineBits / tile.bits);
  if (tile.rows != 8 && (tile.rows != 16 || !tile.scales))
    fail("the tile's rows must be 8, or with scales 16");
}

// Also fills in the tile's format.
const void* checked_weight(const Tensor& x, const Tensor& weight, const Optional& scales, int64_t bits,
                           int64_t group, PackedTile& tile) {
  const TensorChecker call(x);
  const int64_t depth = x.size(1);
  if (scales ? bits != 4 && bits != 8 : bits != 16)
    fail("bits must be 16, or with scales 4 or 8; got ", bits);
  tile.bits = bits;
  if (!scales) return call.check<void>("weight", weight, {x.scalar_type()}, {at_least(16), depth});
  if (group < depth && group != 128 && (group != 32 || bits != 4)) {
    fail("the group must be 128, the whole depth, or with 4 bits 32; got ", group);
  }
  tile.group = check_range("group", group, 32);
  tile.has_zeros = bits == 4 && scales->dim() == 3 && scales->size(2) == 2;
  tile.scales = call.check<void>("scales", *scales, {x.scalar_type()},
                                 {(depth - 1) / group + 1, weight.size(0), 1 + tile.has_zeros});
  const int64_t lines = (depth * bits - 1) / kLineBits + 1;
  return call.check<void>("weight", weight, kInt32, {at_least(16), lines * kLineBits / 32});
}

Routing checked_routing(const TensorChecker& call, const Optional& sizes, const Optional& members,
                        const Tensor& scores, const Tensor& logits, const Optional& bias, int64_t routed,
                        bool has_shared) {
  Routing routing{};
  routing.router.scores =
      call.check<float>("scores", scores, kFloat32, {at_least(1), at_least(1 + has_shared)});
  routing.experts = check_range("routed", routed, scores.size(1) - has_shared) + has_shared;
  routing.tokens = scores.size(0);
  routing.pairs = check_range("the number of pairs", scores.numel(), 1);
  if (sizes && members) {
    routing.groups = {call.check<int32_t>("sizes", *sizes, kInt32, {routing.experts}),
                      call.check<int32_t>("members", *members, kInt32, {routing.experts, routing.tokens})};
    return routing;
  }
  check_range("without sizes and members, the number of tokens", routing.tokens, 1, kMaxRoutedTokens);
  check_range("without sizes and members, a token's experts", scores.size(1), 1, 32);
  routing.router.routed = check_range("without sizes and members, routed", routed, 1, kMaxRoutedExperts);
  routing.router.logits = call.check<float>("logits", logits, kFloat32, {routing.tokens, at_least(routed)});
  routing.router.width = logits.size(1);
  if (bias) routing.router.bias = call.check<float>("bias", *bias, kFloat32, {routed});
  return routing;
}

void experts_product(Tensor weight, Optional scales, int64_t bits, int64_t group, int64_t rows, int64_t warps,
                     int64_t depth, int64_t stages, Optional sizes, Optional members, Tensor scores,
                     Tensor logits, Optional bias, int64_t routed, bool has_shared, Tensor x,
                     Optional squares, double eps, Tensor out, Optional gains, bool is_gated, bool is_gelu) {
  const TensorChecker call(x);
  const Routing routing = checked_routing(call, sizes, members, scores, logits, bias, routed, has_shared);
  Product product{};
  product.rows = is_gated ? routing.tokens : routing.pairs;
  product.x = call.check<void>("x", x, kHalves, {product.rows, at_least(1)});
  product.depth = check_range("the depth of x", x.size(1), kDepthStep);
  PackedTile tile{check_range("the tile's rows", rows, 8, 16), check_range("warps", warps, 1, kMaxWarps),
                  check_range("the tile's depth", depth, kDepthStep, 4096), check_range("stages", stages, 2)};
  product.weight = checked_weight(x, weight, scales, bits, group, tile);
  check_tile(tile);
  if (product.depth % kDepthStep || weight.size(0) % (16 * routing.experts)) {
    fail("the depth must be a multiple of ", kDepthStep, ", and each expert's rows of 16");
  }
  product.columns = weight.size(0) / routing.experts;
  if (squares) product.squares = call.check<int64_t>("squares", *squares, kInt64, {product.rows});
  product.eps = static_cast<float>(eps);
  product.mean_per_square = static_cast<float>(1.0 / (0x1p24 * product.depth));
  product.type = float_type(x);
  const Output output{
      call.check<void>("out", out, {x.scalar_type()}, {routing.pairs, product.columns / (1 + is_gated)}),
      gains ? call.check<float>("gains", *gains, kFloat32, {routing.experts}) : nullptr, is_gated, is_gelu};
  const DeviceScope scope(call.device());
  launch(product, tile, routing, output, scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(draftline, library) {
  library.def(
      "experts_product(Tensor weight, Tensor? scales, int bits, int group, int rows, int warps, int depth, "
      "int stages, Tensor? sizes, Tensor? members, Tensor(a!) scores, Tensor logits, Tensor? bias, "
      "int routed, bool has_shared, Tensor x, Tensor? squares, float eps, Tensor(b!) out, Tensor? gains, "
      "bool is_gated, bool is_gelu) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) {
  library.impl("experts_product", TORCH_BOX(&experts_product));
}

}  // namespace draftline::experts
