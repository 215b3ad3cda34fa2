// x @ weight.T for the few rows of a decoding round, on Hopper. Each epilogue is the twin, bit for bit, of a
// kernel in draftline/kernels/gpu, which takes over when there are more rows.
#pragma once

#include <variant>

#include "kernels.h"

namespace draftline {

constexpr int kThinMaxRows = 32;
constexpr int kThinMaxWarps = 8;
constexpr int kThinDepthStep = 64;
constexpr int kThinPage = 16;

struct ThinTile {
  int warps;  // Each multiplies 16 weight rows.
  int depth;  // Weight columns in a stage of shared memory.
  int stages;
};

struct PlainOutput {
  void* out;
  bool is_float32;
};

struct GatedOutput {
  void* out;
};

struct ResidualOutput {
  const float* old_residual;  // Optional.
  const float* gain;          // Optional.
  float* residual;
  void* values;
  int64_t* squares;
  int64_t* zeros;
};

struct AttentionOutput {
  const int32_t* slots;
  const int32_t* positions;
  const int32_t* rope_rows;
  const float* rope_table;
  const int32_t* block_table;
  int blocks;
  int head_size;
  int kv_size;
  void* queries;
  void* keys;
  void* values;
};

struct ThinProduct {
  const void* x;
  const void* weight;
  const float* bias;       // Optional.
  const int64_t* squares;  // Optional: x is still to be divided by its root mean square.
  float eps;
  float mean_per_square;
  FloatType type;
  int rows;
  int columns;
  int depth;
  ThinTile tile;
};

using ThinOutput = std::variant<PlainOutput, GatedOutput, ResidualOutput, AttentionOutput>;

void launch_thin_product(const ThinProduct& product, const ThinOutput& output, cudaStream_t stream);

}  // namespace draftline
