// Finishes a warp's part of a product in which the weights are the tensor cores' first operand, so that a
// thread's sums are of two columns eight apart.
#pragma once

#include "epilogues.cuh"
#include "hopper.cuh"
#include "warpgroup.cuh"

namespace draftline {

constexpr int kWarpColumns = 16;
constexpr int kRowGroup = 8;

// A warp's first row and column, and how many columns it has: 16, 8 or none.
struct Patch {
  int row, column, columns;
};

// Adds up each cell over the eight lanes that share its row. Lane 4 * i + j gets cell i % kCells of its rows.
template <int kCells>
__device__ int64_t sum_by_cell(int64_t (&sums)[kCells], int lane) {
#pragma unroll
  for (int bit = 4; bit > 0; bit /= 2) {
    const bool is_upper = lane / 4 & bit;
#pragma unroll
    for (int cell = 0; cell < bit && cell < kCells; ++cell) {
      // Where there are more cells than this bit, a lane keeps half of them and hands over the rest.
      const int64_t low = sums[cell], high = sums[(cell + bit) % kCells];
      sums[cell] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, 4 * bit);
    }
  }
  return sums[0];
}

// `multiply` fills `totals`, and hides the latency of what is loaded before it. A thread ends up with two
// neighbouring columns of two rows in each group of eight.
template <typename T, int kRows, bool kAdds, typename Output, typename Multiply>
__device__ __forceinline__ void multiply_and_store(const Product& product, const Output& output, Patch patch,
                                                   const float* totals, Multiply multiply) {
  constexpr int kCells = 2 * kRows / kRowGroup;
  using Place = decltype(place_of(output, 0));
  const int lane = threadIdx.x % kWarpSize;
  const bool is_odd = lane / 4 % 2;
  const auto row_of = [&](int cell) { return patch.row + cell / 2 * kRowGroup + lane % 4 * 2 + cell % 2; };
  const int column = patch.column + lane / 4 + (is_odd ? 7 : 0);
  const auto cell_at = [&](int cell) {
    return Cell{min(row_of(cell), product.rows - 1), min(column, product.columns - 2), product.columns};
  };
  Floats<2> bias = bias_at(product, cell_at(0).column);
  decltype(load<2>(output, Cell{}, Place{})) inputs[kCells];
  decltype(target_of<T>(output, Cell{}, Place{})) targets[kCells];
  for (int cell = 0; cell < kCells; ++cell) {
    const Place place = place_of(output, cell_at(cell).row);
    if (!kIsResidual<Output>) inputs[cell] = load<2>(output, cell_at(cell), place);
    targets[cell] = target_of<T>(output, cell_at(cell), place);
    asm volatile("" ::"l"(targets[cell].out));  // Else the compiler leaves this until after the product.
  }
  hopper::wait_for_previous_kernel();
  int64_t squares[kCells];
  Floats<2> addends[kCells];
  for (int cell = 0; cell < kCells; ++cell) {
    if (kIsResidual<Output>) inputs[cell] = load<2>(output, cell_at(cell), Place{});
    squares[cell] = !kIsResidual<Output> && product.squares ? product.squares[cell_at(cell).row] : 0;
    if (kAdds) addends[cell] = addend_at(product, cell_at(cell));
  }

  multiply();
  if (!patch.columns) return;

  Floats<2> sums[kCells];
  for (int cell = 0; cell < kCells; ++cell) {
    // One exchange makes the columns neighbours.
    const float low = totals[cell / 2 * 4 + cell % 2], high = totals[cell / 2 * 4 + cell % 2 + 2];
    const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
    const float scale = kIsResidual<Output> ? 1.0f : row_scale(product, squares[cell]);
    sums[cell] =
        added({__fmul_rn(is_odd ? other : low, scale), __fmul_rn(is_odd ? high : other, scale)}, bias);
    if (kAdds) sums[cell] = added(sums[cell], addends[cell]);
  }
  for (int cell = 0; cell < kCells; ++cell) {
    const bool is_own = patch.columns == kWarpColumns || !is_odd;
    const bool is_live = row_of(cell) < product.rows && column < product.columns && is_own;
    squares[cell] = store<T>(targets[cell], inputs[cell], sums[cell], is_live);
  }
  if constexpr (kIsResidual<Output>) {
    const int64_t sum =
        sum_by_cell(squares, lane);  // Each row is in another lane, so one atomic adds them all.
    if (lane / 4 < kCells && row_of(lane / 4) < product.rows) {
      finish_row(output, row_of(lane / 4), patch.column, sum);
    }
  }
}

}  // namespace draftline
