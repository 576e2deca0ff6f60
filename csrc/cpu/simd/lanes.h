// Loops for rows that may be narrow, such as a branch's ten channels. Where `each_vector` ends in ever
// narrower vectors, these end in one masked vector if the instruction set has masks.
#pragma once

#include "cpu/simd/elements.h"

namespace astm::ASTM_ISA {

// Loads and stores all lanes of a vector.
template <class V>
struct AllLanes {
  static V zero() { return V{}; }
  V load(const float* from) const { return ASTM_ISA::load<V>(from); }

  template <class T, class Value>
  void store(T* to, Value value) const {
    ASTM_ISA::store(to, value);
  }

  template <class T>
  void add_to(T* to, V value) const {
    ASTM_ISA::add_to(to, value);
  }

#ifdef ASTM_BFLOAT16
  // Each in the lower half of a lane.
  ElementsLike<V> load(const Rounded* from) const;
#endif
};

#ifdef __AVX512F__
// The same for the first few. The others load as 0.
struct SomeLanes {
  using V = Vector<16>;

  static V zero() { return V{}; }
  V load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
  void store(float* to, V value) const { _mm512_mask_storeu_ps(to, mask, value); }
  void add_to(float* to, V value) const { store(to, load(to) + value); }

  void add_to(double* to, V value) const {
    for (int first = 0; first < 16; first += 8) {
      Vector<8, double> half{};
      for (int lane = 0; lane < 8; ++lane) half[lane] = value[first + lane];
      _mm512_mask_storeu_pd(to + first, mask >> first,
                            _mm512_maskz_loadu_pd(mask >> first, to + first) + half);
    }
  }

#ifdef ASTM_BFLOAT16
  ElementsLike<V> load(const Rounded* from) const {
    return bits_as<ElementsLike<V>>(_mm512_maskz_cvtepu16_epi32(mask, _mm256_maskz_loadu_epi16(mask, from)));
  }
  void store(Rounded* to, V value) const {
    _mm256_mask_storeu_epi16(to, mask, bits_as<__m256i>(_mm512_cvtneps_pbh(value)));
  }
  void store(Element* to, ElementsLike<V> value) const {
    _mm512_mask_storeu_epi32(to, mask, bits_as<__m512i>(value));
  }
#endif

  __mmask16 mask;
};
#endif

#ifdef ASTM_BFLOAT16
template <class V>
inline ElementsLike<V> AllLanes<V>::load(const Rounded* from) const {
#ifdef __AVX512F__
  return SomeLanes{0xffff}.load(from);
#else
  const auto halves = ASTM_ISA::load<Vector<lanes_of<V>, Rounded>>(from);
  if constexpr (lanes_of<V> == 1) {
    return halves;
  } else {
    return __builtin_convertvector(halves, ElementsLike<V>);
  }
#endif
}
#endif

// Calls `f(lanes, column)`, with one of the two types above.
template <class F>
[[gnu::always_inline]] inline void each_lanes(Index columns, const F& f) {
#ifdef __AVX512F__
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) f(AllLanes<Vector<kLanes>>{}, column);
  if (column < columns) f(SomeLanes{__mmask16((1 << (columns - column)) - 1)}, column);
#else
  each_vector(columns, [&](auto v, Index column) { f(AllLanes<decltype(v)>{}, column); });
#endif
}

// As `each_strip`: calls `f(lanes, column, first_row, end_row)`.
template <class F>
[[gnu::always_inline]] inline void each_strip_of_lanes(Index rows, Index columns, const F& f) {
  for (Index row = 0; row < rows; row += kStripRows) {
    each_lanes(columns,
               [&](auto lanes, Index column) { f(lanes, column, row, min(row + kStripRows, rows)); });
  }
}

// Fills a matrix. `column(lanes, c)` gives the function from a row to its vector at that column.
template <class T, class Column>
[[gnu::always_inline]] inline void fill_rows(Index rows, Index columns, Strided<T> to, const Column& column) {
  each_strip_of_lanes(rows, columns, [&column, to](auto lanes, Index c, Index first, Index end) {
    const auto value = column(lanes, c);
    const Strided<T> own = to.from(0, c);  // a copy, which no store can change
    for (Index row = first; row < end; ++row) lanes.store(own.at(row), value(row));
  });
}

}  // namespace astm::ASTM_ISA
