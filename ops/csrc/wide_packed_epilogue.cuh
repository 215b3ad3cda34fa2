// Finishes a warp's 32 columns of a wide packed tile. They are dealt out to the tensor cores so that a thread
// has a quad, four neighbouring columns, of every fourth pair of rows, and stores whole sectors with the
// rest.
#pragma once

#include "thin_epilogue.cuh"

namespace draftline {

constexpr int kQuadColumns = 32;

template <int kRows>
using Quads = float[2][kRows / 2];  // By operand.

// The column for a line of one of the two operands' four halves. Quads are shuffled so that a half's columns
// lie in different banks of shared memory.
__device__ inline int quad_column(int half, int line) { return 4 * line + (half ^ line / 2); }

// It takes 16 rows in a pass, and loads a pass ahead.
template <typename T, int kRows, typename Output>
class QuadEpilogue {
 public:
  // To be made before the product, which hides the latency of these loads.
  __device__ QuadEpilogue(const Product& product, const Output& output, int row, int end_row, int column)
      : product_(product), output_(output), row_(row), end_row_(end_row), first_column_(column) {
    rows_[0] = row_in(0), rows_[1] = row_in(1);
  }

  __device__ void finish(const Quads<kRows>& totals) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) load_cell(0, cell, rows_[0]);
    [[maybe_unused]] const auto first = inputs_[0];
    if constexpr (kIsResidual<Output>) prefetch(output_.old_residual);
    prefetch(product_.addend);
#pragma unroll 1
    for (int pass = 0; row_ + pass * kPassRows < end_row_; ++pass) {
      const Row own = rows_[0];
      const float own_scale = row_scale(product_, own.squares);
      rows_[0] = rows_[1], rows_[1] = row_in(pass + 2);
      Floats<4> quads[kCells];
      take(totals, pass, quads);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        Floats<4>& sums = quads[cell] = ordered(quads[cell]);
        const float scale = kIsResidual<Output> ? 1.0f : from_lane(own_scale, row_of(cell));
        for (float& sum : sums.values) sum = kIsResidual<Output> ? sum : __fmul_rn(sum, scale);
      }
      add(product_.bias, quads, [&](int) { return cell_at(0, 0).column; });
      add(product_.addend, quads, [&](int cell) { return cell_at(pass, cell).offset(); });
      int64_t squares[kCells];
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        const auto target = target_of<T>(output_, cell_at(pass, cell), from_lane(own.place, row_of(cell)));
        if constexpr (kIsResidual<Output>) inputs_[cell].gain = first.gain;  // Saves the registers.
        squares[cell] = store<T>(target, inputs_[cell], quads[cell], is_live(pass, cell));
        load_cell(pass + 1, cell, rows_[0]);
      }
      if constexpr (kIsResidual<Output>) {
        const int64_t sum = sum_by_cell(squares, lane());
        const int row = row_ + pass * kPassRows + row_of(lane() / 4);
        if (lane() / 4 < kCells && row < end_row_) finish_row(output_, row, first_column_, sum);
      }
    }
  }

 private:
  static constexpr int kPassRows = 16;
  static constexpr int kCells = 4;  // A thread's quads in a pass.

  using Place = decltype(place_of(std::declval<Output>(), 0));

  // A lane loads this for one row of a pass, and hands it to those that need it.
  struct Row {
    Place place;
    int64_t squares;
  };

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int row_of(int cell) { return cell / 2 * kRowGroup + lane() % 4 * 2 + cell % 2; }
  __device__ int own_column() const { return first_column_ + lane() / 4 * 4; }

  __device__ bool is_live(int pass, int cell) const {
    return row_ + pass * kPassRows + row_of(cell) < end_row_ && own_column() < product_.columns;
  }

  // The nearest that is inside the matrix.
  __device__ Cell cell_at(int pass, int cell) const {
    return {min(row_ + pass * kPassRows + row_of(cell), end_row_ - 1),
            min(own_column(), product_.columns - 4), product_.columns};
  }

  __device__ Row row_in(int pass) const {
    const int row = min(row_ + pass * kPassRows + lane() % kPassRows, end_row_ - 1);
    return {place_of(output_, row), !kIsResidual<Output> && product_.squares ? product_.squares[row] : 0};
  }

  template <typename Value>
  __device__ static Value from_lane(Value value, int source) {
    int words[(sizeof(Value) + 3) / 4];
    memcpy(words, &value, sizeof(Value));
    for (int at = 0; at < int(sizeof(Value) / 4); ++at) words[at] = __shfl_sync(kAllLanes, words[at], source);
    memcpy(&value, words, sizeof(Value));
    return value;
  }

  __device__ void load_cell(int pass, int cell, Row row) {
    inputs_[cell] = load<4>(output_, cell_at(pass, cell), from_lane(row.place, row_of(cell)));
  }

  template <typename OffsetOf>
  __device__ static void add(const float* optional, Floats<4> (&quads)[kCells], OffsetOf offset_of) {
    if (!optional) return;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      Floats<4> terms = load_floats<4>(optional, offset_of(cell), -0.0f);
      for (int at = 0; at < 4; ++at) quads[cell][at] = __fadd_rn(quads[cell][at], terms[at]);
    }
  }

  // The later passes' lines of an optional matrix.
  __device__ void prefetch(const float* matrix) const {
    if (!matrix) return;
#pragma unroll 1
    for (int row = row_ + kPassRows + lane(); row < end_row_; row += kWarpSize) {
      hopper::prefetch_line(matrix +
                            Cell{row, min(first_column_, product_.columns - 4), product_.columns}.offset());
    }
  }

  // Registers need constant indices, so each pass has its own branch.
  template <int kLeast = 0, int kEnd = kRows / kPassRows>
  __device__ __forceinline__ static void take(const Quads<kRows>& totals, int pass,
                                              Floats<4> (&quads)[kCells]) {
    if constexpr (kEnd - kLeast > 1) {
      constexpr int kMiddle = (kLeast + kEnd) / 2;
      if (pass < kMiddle) return take<kLeast, kMiddle>(totals, pass, quads);
      take<kMiddle, kEnd>(totals, pass, quads);
    } else {
#pragma unroll
      for (int at = 0; at < 4 * kCells; ++at) {
        const int cell = at / 4, half = at % 4, place = (2 * kLeast + cell / 2) * 4 + half % 2 * 2 + cell % 2;
        asm volatile("mov.f32 %0, %1;" : "=f"(quads[cell][half]) : "f"(totals[half / 2][place]));
      }
    }
  }

  // Undoes the shuffle of `quad_column`.
  __device__ static Floats<4> ordered(Floats<4> quad) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const Floats<4> before = quad;
      for (int at = 0; at < 4; ++at)
        quad[at] = lane() / 8 & bit ? before.values[at ^ bit] : before.values[at];
    }
    return quad;
  }

  const Product& product_;
  const Output& output_;
  const int row_, end_row_, first_column_;
  Row rows_[2];  // Of this pass and the next.
  decltype(load<4>(std::declval<Output>(), Cell{}, Place{})) inputs_[kCells];
};

}  // namespace draftline
