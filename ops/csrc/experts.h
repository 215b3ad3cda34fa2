// The two products of a mixture of experts that have few rows each, on Hopper. They are the twins, bit for
// bit, of the kernel in draftline/kernels/gpu/mixtures/experts.py. A pair is one token's choice of one expert.
#pragma once

#include "product.h"

namespace draftline::experts {

constexpr int kMaxWarps = 8;
constexpr int kMaxRoutedTokens = 8;
constexpr int kMaxRoutedExperts = 256;

// What draftline/kernels/gpu/mixtures/routing.py works out.
struct Groups {
  const int32_t* sizes;    // [experts]: how many pairs each has.
  const int32_t* members;  // [experts, tokens]: those pairs.
};

// With these in its place, each block routes a few tokens for itself.
struct Router {
  const float* logits;  // [tokens, width]
  const float* bias;    // Optional: experts are ranked by their sigmoids plus this.
  float* scores;        // [pairs]: the down product writes each one's logit.
  int width;
  int routed;  // If there is one expert more, every token takes it.
};

struct Routing {
  Groups groups;
  Router router;
  int experts, tokens, pairs;
};

// A row for each pair. With `is_gated` x has a row for each token, and otherwise one for each pair.
struct Output {
  void* out;
  const float* gains;  // Optional: by expert, for the down product.
  bool is_gated, is_gelu;
};

// `product.columns` are one expert's. A tile without scales is for 16-bit weights, and has 8 rows.
// The down product reads the routing while the kernel before still runs. So that must be the gated product,
// or another that lets the next kernel start only after it has waited itself.
void launch(const Product& product, const PackedTile& tile, const Routing& routing, const Output& output,
            cudaStream_t stream);

}  // namespace draftline::experts
