// What LoRA adapters add to a product, on Hopper. draftline/kernels/adapters.py describes the arguments.
#pragma once

#include "kernels.h"

namespace draftline::lora {

constexpr int kRankStep = 16;
constexpr int kMostModules = 4;
constexpr int kRowGroup = 8;
constexpr int kMaxTileHeight = 64;

struct alignas(8) Place {
  int start, steps;  // Both count in `kRankStep`.
};

struct Problem {
  const void *x, *weights;
  const int64_t* squares;  // Optional: x is still to be divided by its root mean square.
  const int32_t *tile_rows, *sources;
  const Place* places;  // Of the product's first module.
  int64_t *sums, *next_sums;
  float* out;
  float eps, mean_per_square;
  FloatType type;
  int inputs, outputs, tiles, tile_height, modules, all_modules, sums_width;
};

void launch(const Problem& problem, cudaStream_t stream);

}  // namespace draftline::lora
