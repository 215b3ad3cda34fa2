// x @ weight.T on Hopper: a thin kernel for the few rows of a decoding round, a wide one for more, and two
// for quantised weights.
// Each epilogue is the twin, bit for bit, of a kernel in draftline/kernels/gpu, which serves all other cases.
#pragma once

#include <type_traits>
#include <variant>

#include "kernels.h"

namespace draftline {

constexpr int kThinMaxRows = 32;
constexpr int kThinMaxWarps = 4;
constexpr int kWideMaxRows = 128;
constexpr int kTallMaxRows = 192, kTallMinColumns = 32, kTallMaxColumns = 192;
constexpr int kPackedMaxWarps = 8;
constexpr int kWidePackedWarps = 16, kWidePackedMinRows = 96, kWidePackedMaxRows = 144;
constexpr int kLineBits = 1024;
constexpr int kDepthStep = 64;
constexpr int kPage = 16;

struct ThinTile {
  int warps;  // Each multiplies 16 weight rows.
  int depth;  // Weight columns in a stage of shared memory.
  int stages;
};

struct WideTile {
  int rows;     // A multiple of 8, up to 192. With more than 128 the tile is tall.
  int columns;  // A multiple of 16, up to 256; or if it is tall, from 32 to 192.
  int depth;    // Weight columns in a stage of shared memory.
  int down;     // 2 if blocks work in pairs that share their weights, else 1.
  int across;   // 2 if they work in pairs that share their x, else 1.
};

// With the weights' format, which draftline/kernels/packing.py defines.
struct PackedTile {
  int rows;   // 8, 16, 32, 64 or 128.
  int warps;  // Each multiplies 16 weight rows.
  int depth;  // Weight columns in a stage of shared memory: whole lines of codes.
  int stages;
  const void* scales;
  int bits;
  int group;  // 128, the depth or more, or with 4 bits also 32.
  bool has_zeros;
};

// One of 16 warps' columns, with 96 to 144 rows in steps of 16. Its group is not 32.
struct WidePackedTile : PackedTile {};

struct PlainOutput {
  void* out;
  bool is_float32;
};

template <bool kIsGelu>
struct GatedOutput {
  void* out;
};

template <typename Output>
constexpr bool kIsGatedOutput =
    std::is_same_v<Output, GatedOutput<false>> || std::is_same_v<Output, GatedOutput<true>>;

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

struct Product {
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
  const float* addend;  // Optional: [rows, columns], added after the bias.
};

using ProductOutput =
    std::variant<PlainOutput, GatedOutput<false>, GatedOutput<true>, ResidualOutput, AttentionOutput>;

void launch_product(const Product& product, ThinTile tile, const ProductOutput& output, cudaStream_t stream);
void launch_product(const Product& product, WideTile tile, const ProductOutput& output, cudaStream_t stream);
void launch_product(const Product& product, PackedTile tile, const ProductOutput& output,
                    cudaStream_t stream);
void launch_product(const Product& product, WidePackedTile tile, const ProductOutput& output,
                    cudaStream_t stream);

}  // namespace draftline
