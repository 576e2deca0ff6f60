#include "cpu/simd/lanewise.h"

namespace astm::ASTM_ISA {
namespace {

struct Operands {
  Lanewise<const float> a, b;
  Lanewise<float> c;
  Index depth;
  bool accumulate;
  In ahead;
};

template <int Rows, int Columns>
[[gnu::noinline]] void register_tile(const Operands& operands) {
  using V = Vector<kLanes>;
  const auto [a, b, c, depth, accumulate, ahead] = operands;  // copies, which no store can change
  V sums[Rows][Columns] = {};
#pragma GCC unroll 1
  for (Index k = 0; k < depth; ++k) {
    __builtin_prefetch(ahead.at(k), 0, 2);
    V values[Columns];
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) values[j] = load<V>(b.at(k, j));
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const V factor = load<V>(a.at(i, k));
#pragma GCC unroll 8
      for (int j = 0; j < Columns; ++j) sums[i][j] += factor * values[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      store(c.at(i, j), accumulate ? load<V>(c.at(i, j)) + sums[i][j] : sums[i][j]);
    }
  }
}

template <int Rows = kLanewiseRows, int Columns = kLanewiseColumns>
void tile_of_size(Index rows, Index columns, const Operands& operands) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile_of_size<Rows - 1, Columns>(rows, columns, operands);
  }
  if constexpr (Columns > 1) {
    if (columns < Columns) return tile_of_size<Rows, Columns - 1>(rows, columns, operands);
  }
  register_tile<Rows, Columns>(operands);
}

}  // namespace

void multiply_lanewise(Lanewise<const float> a, Lanewise<const float> b, Lanewise<float> c, Index rows,
                       Index columns, Index depth, bool accumulate, In ahead) {
  const Index height = even_piece(rows, kLanewiseRows), width = even_piece(columns, kLanewiseColumns);
  for (Index i = 0; i < rows; i += height) {
    for (Index j = 0; j < columns; j += width, ahead = ahead.from(depth)) {
      const Operands operands{a.from(i, 0), b.from(0, j), c.from(i, j), depth, accumulate, ahead};
      tile_of_size(min(height, rows - i), min(width, columns - j), operands);
    }
  }
}

}  // namespace astm::ASTM_ISA
