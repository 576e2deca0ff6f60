// The matrix product behind every primitive, and the layouts that it reads.
#pragma once

#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {

// A product may be a batch of products, and each of those a sum of terms. `batch` and `term` are the
// distances from one matrix to the next.

// Read one at a time, so it may lie either way round: (i, k) is at `i * row + k * step`.
template <class T>
struct LeftOf {
  const T* data;
  Index row, step, batch, term = 0;

  // The batch as the terms of one sum.
  LeftOf summed() const { return {data, row, step, 0, batch}; }
};

// Read in vectors: (k, j) is at `k * step + place(j, panel)`.
template <class T>
struct RightOf {
  const T* data;
  Index step, panel, batch, term = 0;

  RightOf summed() const { return {data, step, panel, 0, batch}; }
};

using Left = LeftOf<float>;
using Right = RightOf<float>;

inline Index place(std::size_t column, Index panel) { return column / kPanel * panel + column % kPanel; }

struct Result {
  float* data;
  Index row, batch;
  bool accumulate;
  bool rounded = false;  // then `data` holds elements, for another product's left operand
};

// `depth` counts values, whatever the operands hold.
struct Extent {
  Index rows, columns, depth, batch = 1, terms = 1;
};

inline Left left(In m, Index batch_rows = 0) { return {m.data, m.stride, 1, batch_rows * m.stride}; }
inline Left transposed(In m, Index batch_rows = 0) { return {m.data, 1, m.stride, batch_rows * m.stride}; }
inline Right right(In m, Index batch_rows = 0) { return {m.data, m.stride, kPanel, batch_rows * m.stride}; }

inline Result into(Out m, bool accumulate = false, Index batch_rows = 0) {
  return {m.data, m.stride, batch_rows * m.stride, accumulate};
}

inline Result into_rounded(RoundedOut m, Index batch_rows = 0) {
  const Index row = m.stride / kPerElement;
  return {reinterpret_cast<float*>(m.data), row, batch_rows * row, false, true};
}

// c = a b, or c += a b. Touches nothing beyond the extent, whatever its sizes. A sum of no terms is 0.
void multiply(LeftOf<Element> a, RightOf<Element> b, Result c, Extent extent);

// The same memory as elements.
inline Strided<const Element> as_elements(RoundedIn m) {
  return {reinterpret_cast<const Element*>(m.data), m.stride / kPerElement};
}

#ifdef ASTM_BFLOAT16
inline LeftOf<Element> left(RoundedIn rows, Index batch_rows = 0) {
  const auto m = as_elements(rows);
  return {m.data, m.stride, 1, batch_rows * m.stride};
}
inline LeftOf<Element> transposed(PairedIn m, Index batch_rows = 0) {
  return {m.data, 1, m.stride, batch_rows * m.stride};
}
inline RightOf<Element> right(PairedIn m, Index batch_rows = 0) {
  return {m.data, m.stride, kPanel, batch_rows * m.stride};
}

// An operand of floats is first rounded into scratch memory.
void multiply(Left a, RightOf<Element> b, Result c, Extent extent);
void multiply(LeftOf<Element> a, Right b, Result c, Extent extent);
void multiply(Left a, Right b, Result c, Extent extent);
#endif

// Memory that this thread needs next. While a Prefetch lives, the thread's products fetch it into the cache
// bit by bit, so that the wait for memory hides behind their arithmetic. The newest Prefetch goes first.
class Prefetch {
 public:
  Prefetch();
  ~Prefetch();
  Prefetch(const Prefetch&) = delete;
  static Prefetch* current();

  // The region's whole rows, in each tensor that is not null.
  template <class... Tensors>
  void add(const Region& region, Tensors... tensors) {
    (add_range(region.of(tensors).data, region.rows * region.width), ...);
  }

  void add_range(const float* data, Index size) {
    if (data && count_ < kMostRanges) ranges_[count_++] = {data, size};
  }

  // The next `size` floats, which the caller will fetch, or `otherwise` if there are none. They may run
  // past the end of their range.
  const float* claim(Index size, const float* otherwise) {
    Prefetch& active = next_ == count_ && outer_ ? *outer_ : *this;
    if (active.next_ == active.count_) return otherwise;
    Range& range = active.ranges_[active.next_];
    const float* first = range.data;
    range = {first + min(size, range.size), range.size - size};
    active.next_ += range.size <= 0;
    return first;
  }

 private:
  static constexpr Index kMostRanges = 8;
  struct Range {
    const float* data;
    Index size;
  };

  Prefetch* outer_;
  Range ranges_[kMostRanges];
  Index count_ = 0, next_ = 0;
};

// to(j, i) = from(i, j).
void transpose(In from, Index rows, Index columns, Out to);

// The same as a right operand, with `elements(columns)` rows.
void transpose_paired(In from, Index rows, Index columns, Strided<Element> to);

// What `pack` made of the weight for these kernels, if anything.
inline const float* packed_of(const Weight& weight) {
  return Floating::kRounds ? weight.packed_bf16 : weight.packed;
}

// Whether `pack` keeps the sums of this weight's taps, which long convolutions multiply by.
inline bool keeps_sums(const Weight& weight) { return weight.taps % 6 == 3 && weight.taps > 3; }

// Packs the taps as (C_in, C_out) if `forward`, else as (C_out, C_in). `with_sums`, two more taps follow for
// each three g0, g1, g2: (g0 + g1 + g2) / 2 and (g0 - g1 + g2) / 2, which are rounded only once.
void pack_panels(const Weight& weight, bool forward, bool with_sums, Index threads, float* packed);

// A weight's taps as right operands, in panels that are each contiguous.
class Panels {
 public:
  // Each tap as (C_in, C_out). Packs the weight into scratch memory unless it came packed. One in eight bits
  // has none.
  static Panels forward(Scratch& scratch, const Weight& weight, Index threads, bool with_sums = false);
  // Each tap as (C_out, C_in).
  static Panels backward(Scratch& scratch, const Weight& weight, Index threads, bool with_sums = false);
  // The elements in a weight that came packed.
  static Index size(const Weight& weight);

  // Further terms are the taps `apart` from each other.
  RightOf<Element> tap(Index index, Index apart = 0) const {
    const auto* first = reinterpret_cast<const Element*>(data + index * distance);
    return {first, kPanel, depth * kPanel, 0, apart * distance};
  }

  const float* data;
  Index depth, distance;  // a panel's rows, and the elements from one tap to the next
  bool cold = false;      // packed before this call, so perhaps no longer in any cache
};

}  // namespace astm::ASTM_ISA
