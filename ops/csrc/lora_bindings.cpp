// torch.ops.draftline.lora_addend. It trusts the tiles' rows, the places and the sources, which are on the
// device.
#include <torch/csrc/stable/library.h>

#include <optional>

#include "lora.h"
#include "torch_glue.h"

namespace draftline::lora {
namespace {

void lora_addend(Tensor x, std::optional<Tensor> squares, double eps, Tensor weights, Tensor tile_rows,
                 Tensor places, int64_t first_module, int64_t modules, Tensor sources, Tensor sums,
                 Tensor next_sums, Tensor out) {
  const TensorChecker call(x);
  const Dim some = at_least(1);
  Problem problem{};
  problem.x = call.check<void>("x", x, kHalves, {some, some});
  const int64_t rows = x.size(0);
  if (squares) problem.squares = call.check<int64_t>("squares", *squares, kInt64, {rows});
  problem.weights = call.check<void>("weights", weights, {x.scalar_type()}, {some});
  problem.tile_rows = call.check<int32_t>("tile_rows", tile_rows, kInt32, {some, some});
  problem.tiles = tile_rows.size(0);
  problem.tile_height = check_range("a tile's height", tile_rows.size(1), kRowGroup, kMaxTileHeight);
  problem.modules = check_range("modules", modules, 1, kMostModules);
  problem.places = call.check<Place>("places", places, kInt32, {problem.tiles, some, 2});
  problem.all_modules = places.size(1);
  problem.places += check_range("first_module", first_module, 0, problem.all_modules - modules);
  problem.sources = call.check<int32_t>("sources", sources, kInt32, {some});
  problem.inputs = x.size(1);
  problem.outputs = sources.size(0);
  if (problem.inputs % 8 || problem.outputs % 4 || problem.tile_height % kRowGroup) {
    fail("inputs and a tile's height must be multiples of 8, and outputs of 4");
  }
  problem.sums = call.check<int64_t>("sums", sums, kInt64, {rows, at_least(kMostModules * kRankStep)});
  problem.sums_width = sums.size(1);
  problem.next_sums = call.check<int64_t>("next_sums", next_sums, kInt64, {rows, problem.sums_width});
  problem.out = call.check<float>("out", out, kFloat32, {rows, problem.outputs});
  problem.eps = static_cast<float>(eps);
  problem.mean_per_square = static_cast<float>(1.0 / (0x1p24 * problem.inputs));
  problem.type = float_type(x);
  const DeviceScope scope(call.device());
  launch(problem, scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(draftline, library) {
  library.def(
      "lora_addend(Tensor x, Tensor? squares, float eps, Tensor weights, Tensor tile_rows, Tensor places, "
      "int first_module, int modules, Tensor sources, Tensor(a!) sums, Tensor(b!) next_sums, "
      "Tensor(c!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(draftline, CUDA, library) { library.impl("lora_addend", TORCH_BOX(&lora_addend)); }

}  // namespace draftline::lora
