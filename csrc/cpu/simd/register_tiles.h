// The one product, `multiply_in<Format>`. Each unit that includes this compiles it for one format.
#pragma once

#include "cpu/simd/product.h"

namespace astm::ASTM_ISA {
namespace {

// A register tile is up to `tallest(Width)` rows of `Width` vectors. Its sums, one row of b and one value of
// a fill the registers.
constexpr int kUsualWidth = kRegisters / 8, kWidest = kRegisters == 16 ? 3 : 4;

template <class Format>
constexpr int tallest(int width) {
  return min(width == 1 ? Format::kMostRows : 8,
             (kRegisters - Format::kSteps * (width + 1) - Format::kSpareRegisters) / width);
}

// The deepest pass whose column of b stays in L1 or, with AVX-512, in L2.
// This and the next two are judgements from the reasons given, for which no timings were kept.
constexpr Index kDeepest = 320;

// The floats to prefetch for each step of a register tile. Bursts between tiles would stall the multipliers.
template <class Format>
constexpr Index kPace = kLanes / 2 * min(values_per_element<Format>, 2);

// The steps of a register tile in one turn of its loop. With the widest vectors one step is long enough.
constexpr int kUnrolled = kLanes > 8 ? 1 : 4;

// One pass of a product, over some of its terms or a slice of its depth, which it counts in elements.
template <class Format>
struct Pass {
  LeftOf<typename Format::Element> a;
  RightOf<typename Format::Element> b;
  Result c;
  Extent extent;
  Prefetch* prefetch;
};

// The first `count` lanes of a vector, for the last columns of a product. With masks any vector can be cut
// short. Without them ever narrower vectors take over, and only the narrowest is.
#ifdef __AVX512F__
constexpr int kNarrowest = kLanes;

template <class T>
inline Vector<16, T> load_some(const T* from, Index count) {
  return bits_as<Vector<16, T>>(_mm512_maskz_loadu_ps((1 << count) - 1, from));
}

inline void store_some(float* to, Index count, Vector<16> value, bool accumulate) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, accumulate ? load_some(to, count) + value : value);
}
#else
constexpr int kNarrowest = 4;

template <class T>
inline Vector<4, T> load_some(const T* from, Index count) {
  return Vector<4, T>{from[0], from[min(1, count - 1)], from[count - 1]};
}

inline void store_some(float* to, Index count, Vector<4> value, bool accumulate) {
  for (int lane = 0; lane < 3 && lane < count; ++lane) to[lane] = (accumulate ? to[lane] : 0) + value[lane];
}
#endif

template <class V>
inline void store_some_rounded(Rounded* to, Index count, V value) {
#ifdef __AVX512F__
  SomeLanes{__mmask16((1 << count) - 1)}.store(to, value);
#else
  for (Index lane = 0; lane < count; ++lane) store(to + lane, float(value[lane]));
#endif
}

// How a column of tiles is cut: into tiles of nearly equal height, since a low one cannot keep the
// multipliers busy. The `low` ones have a row less than the `high` ones.
struct Heights {
  Index height, high, low;

  Heights(Index rows, Index most) {
    const Index count = ceil_div(rows, most);
    height = ceil_div(rows, count);
    low = count * height - rows;
    high = count - low;
  }
};

// A register tile's results, from its sums of whole numbers. `a` and `b` are as in its first term.
template <class Format, class Element, class Sums, class V, int Rows, int Width>
[[gnu::always_inline]] inline void rescale(const Pass<Format>& pass, const Element* a, const Element* b,
                                           const Index* offsets, const Sums (&sums)[Rows][Width],
                                           V (&results)[Rows][Width]) {
#pragma GCC unroll 8
  for (int j = 0; j < Width; ++j) {
    const auto header = [&](Index term, Index row) __attribute__((always_inline)) {
      return bits_as<V>(load<Sums>(b + term * pass.b.term + offsets[j] + row * kPanel));
    };
    V total = header(0, Format::kTotal);
    for (Index term = 1; term < pass.extent.terms; ++term) total += header(term, Format::kTotal);
    const V scale = header(0, Format::kScale);
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) {
      const Element* row = a + i * pass.a.row;
      const V centred = __builtin_convertvector(sums[i][j], V) - bits_as<float>(row[Format::kZero]) * total;
      results[i][j] = centred * bits_as<float>(row[Format::kScale]) * scale;
    }
  }
}

// A `Ragged` tile's last vector has only `some` columns.
template <bool Ragged, class Format, class V, int Rows, int Width>
[[gnu::always_inline]] inline void store_tile(const Pass<Format>& pass, const V (&results)[Rows][Width],
                                              [[maybe_unused]] Index some, float* c) {
  constexpr int kWhole = Width - Ragged, kSize = lanes_of<V>;
  if (Floating::kRounds && pass.c.rounded) {
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) {
      Rounded* row = reinterpret_cast<Rounded*>(c + i * pass.c.row);
#pragma GCC unroll 8
      for (int j = 0; j < kWhole; ++j) store(row + j * kSize, results[i][j]);
      if constexpr (Ragged) store_some_rounded(row + kWhole * kSize, some, results[i][kWhole]);
    }
    return;
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kWhole; ++j) {
      float* at = c + i * pass.c.row + j * kSize;
      store(at, pass.c.accumulate ? load<V>(at) + results[i][j] : results[i][j]);
    }
    if constexpr (Ragged)
      store_some(c + i * pass.c.row + kWhole * kSize, some, results[i][kWhole], pass.c.accumulate);
  }
}

// Adds the products of the next elements along the depth to a register tile's sums, and moves on.
template <bool Ragged, int Steps, class Format, class Element, class Sums, int Rows, int Width>
[[gnu::always_inline]] inline void take_steps(const Pass<Format>& pass, const Element*& a, const Element*& b,
                                              const Index* offsets, [[maybe_unused]] Index some,
                                              const float*& ahead, Sums (&sums)[Rows][Width]) {
  using Elements = Vector<lanes_of<Sums>, Element>;
  constexpr int kWhole = Width - Ragged;
  __builtin_prefetch(ahead, 0, 2);
  ahead += Steps * kPace<Format>;
  Elements values[Steps][Width];
#pragma GCC unroll 2
  for (int k = 0; k < Steps; ++k) {
#pragma GCC unroll 8
    for (int j = 0; j < kWhole; ++j) values[k][j] = load<Elements>(b + k * pass.b.step + offsets[j]);
    if constexpr (Ragged) values[k][kWhole] = load_some(b + k * pass.b.step + offsets[kWhole], some);
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
    const auto factor = [&](int k) __attribute__((always_inline)) {
      return a[i * pass.a.row + k * pass.a.step] - Elements{};
    };
#pragma GCC unroll 8
    for (int j = 0; j < Width; ++j) {
      if constexpr (Steps == 1) {
        sums[i][j] = in_register(Format::multiply_add(factor(0), values[0][j], sums[i][j]));
      } else {
        sums[i][j] =
            in_register(Format::multiply_add(factor(0), values[0][j], factor(1), values[1][j], sums[i][j]));
      }
    }
  }
  a = in_register(a + Steps * pass.a.step);
  b = in_register(b + Steps * pass.b.step);
}

template <int Lanes, int Width, bool Ragged, int Rows, class Format, class Element>
[[gnu::always_inline]] inline void register_tile(const Pass<Format>& pass, const Element* a, const Element* b,
                                                 const Index* offsets, Index some, float* c) {
  constexpr int kSteps = Format::kSteps;
  for (int i = 0; i < Rows; ++i) __builtin_prefetch(c + i * pass.c.row);
  const Index depth = pass.extent.depth;
  const float* ahead = reinterpret_cast<const float*>(b);
  if (pass.prefetch) ahead = pass.prefetch->claim(kPace<Format> * depth * pass.extent.terms, ahead);
  Vector<Lanes, typename Format::Sum> sums[Rows][Width] = {};
  const Element *a_term = a, *b_term = b;
  for (Index term = 0; term < pass.extent.terms; ++term, a_term += pass.a.term, b_term += pass.b.term) {
    const Element *a_k = a_term, *b_k = b_term;
    Index k = 0;
#pragma GCC unroll kUnrolled
    for (; k + kSteps <= depth; k += kSteps)
      take_steps<Ragged, kSteps>(pass, a_k, b_k, offsets, some, ahead, sums);
    if (kSteps > 1 && k < depth) take_steps<Ragged, 1>(pass, a_k, b_k, offsets, some, ahead, sums);
  }
  if constexpr (Format::kScaled) {
    Vector<Lanes> results[Rows][Width];
    rescale(pass, a, b, offsets, sums, results);
    store_tile<Ragged>(pass, results, some, c);
  } else {
    store_tile<Ragged>(pass, sums, some, c);
  }
}

// The columns of tiles that cover `columns`, in each matrix of the batch.
template <int Lanes, int Width, bool Ragged, int Rows, class Format>
[[gnu::noinline]] void register_tiles(const Pass<Format>& shared, Heights heights, Span columns) {
  const Pass<Format> pass = shared;  // a copy, which no store can change
  const auto& [a, b, c, extent, prefetch] = pass;
  const Index some = columns.end % Lanes;
  for (Index matrix = 0; matrix < extent.batch; ++matrix) {
    for (Index column = columns.begin; column < columns.end; column += Width * Lanes) {
      const Index first = place(column, b.panel);
      Index offsets[Width];
      for (int j = 0; j < Width; ++j) offsets[j] = place(column + j * Lanes, b.panel) - first;
      const auto *from_a = a.data + matrix * a.batch, *from_b = b.data + matrix * b.batch + first;
      float* to = c.data + matrix * c.batch + (c.rounded ? column / kPerElement : column);
      for (Index tile = 0; tile < heights.high; ++tile, from_a += Rows * a.row, to += Rows * c.row) {
        register_tile<Lanes, Width, Ragged, Rows>(pass, from_a, from_b, offsets, some, to);
      }
      if constexpr (constexpr int kLow = Rows - 1; kLow > 0) {
        for (Index tile = 0; tile < heights.low; ++tile, from_a += kLow * a.row, to += kLow * c.row) {
          register_tile<Lanes, Width, Ragged, kLow>(pass, from_a, from_b, offsets, some, to);
        }
      }
    }
  }
}

template <int Lanes, int Width, bool Ragged, int Rows, class Format>
void tiles_of_height(const Pass<Format>& pass, Heights heights, Span columns) {
  if (heights.height == Rows) return register_tiles<Lanes, Width, Ragged, Rows>(pass, heights, columns);
  if constexpr (Rows > 1) tiles_of_height<Lanes, Width, Ragged, Rows - 1>(pass, heights, columns);
}

template <int Lanes, int Width, bool Ragged = false, class Format>
void tiles_of_width(Index width, const Pass<Format>& pass, Span columns) {
  if constexpr (Width > 1) {
    if (width < Width) return tiles_of_width<Lanes, Width - 1, Ragged>(width, pass, columns);
  }
  constexpr int kTallest = tallest<Format>(Width);
  tiles_of_height<Lanes, Width, Ragged, kTallest>(pass, {pass.extent.rows, kTallest}, columns);
}

// Tiles of the usual width as far as they go, then one that takes the remaining vectors, then narrower
// vectors down to kNarrowest.
template <int Lanes, class Format>
void columns_from(Index column, const Pass<Format>& pass) {
  constexpr Index kMost = Lanes < kLanes       ? 1
                          : Format::kSteps > 1 ? kUsualWidth
                                               : kWidest,
                  kUsual = min(kMost, kUsualWidth);
  const bool ragged = Lanes == kNarrowest && pass.extent.columns % Lanes != 0;
  const Index vectors = (pass.extent.columns - column) / Lanes + ragged;
  Index rest = vectors % kUsual;
  if (rest > 0 && vectors > kUsual && rest + kUsual <= kMost) rest += kUsual;
  if (ragged && rest == 0) rest = kUsual;  // only the last tile may be ragged
  const Index middle = column + (vectors - rest) * Lanes, end = column + vectors * Lanes;
  if (column < middle) tiles_of_width<Lanes, kUsual>(kUsual, pass, {column, middle});
  if constexpr (Lanes == kNarrowest) {
    if (ragged) return tiles_of_width<Lanes, kMost, true>(rest, pass, {middle, pass.extent.columns});
  }
  if (middle < end) tiles_of_width<Lanes, kMost>(rest, pass, {middle, end});
  if constexpr (Lanes > kNarrowest) columns_from<Lanes / 2>(end, pass);
}

// Scales belong to whole rows and columns, so a scaled format's terms are never sliced.
template <class Format>
void multiply_in(Pass<Format> whole) {
  auto& [a, b, c, extent, prefetch] = whole;
  if (extent.rows == 0) return;
  extent.depth = elements<Format>(extent.depth);
  if (extent.depth * extent.terms <= kDeepest || (Format::kRounds && c.rounded))
    return columns_from<kLanes>(0, whole);
  // A pass takes some whole terms, or a slice of one.
  const Index depth = Format::kScaled ? extent.depth : even_piece(extent.depth, kDeepest);
  const Index terms = even_piece(extent.terms, max(kDeepest / depth, 1));
  for (Index term = 0; term < extent.terms; term += terms) {
    for (Index k = 0; k < extent.depth; k += depth, c.accumulate = true) {
      Pass<Format> pass = whole;
      pass.extent.depth = min(depth, extent.depth - k);
      pass.extent.terms = min(terms, extent.terms - term);
      pass.a.data += term * a.term + k * a.step;
      pass.b.data += term * b.term + k * b.step;
      columns_from<kLanes>(0, pass);
    }
  }
}

}  // namespace
}  // namespace astm::ASTM_ISA
