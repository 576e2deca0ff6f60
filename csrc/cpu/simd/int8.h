// Products with a weight in eight bits, for inference. The other operand is quantised as it comes: a row's
// values become `(byte - zero) * scale`, over a range that only its own body decides. Sums are exact, so
// every instruction gives the same result.
#pragma once

#include "cpu/simd/product.h"

namespace astm::ASTM_ISA {

using Quad = std::int32_t;  // four bytes

struct Int8 {
  using Value = std::int8_t;
  using Element = Quad;
  using Sum = std::int32_t;
  static constexpr bool kRounds = true, kScaled = true;
  static constexpr int kMostRows = kRegisters > 16 ? 12 : 8;
  // Floats before an operand's first element. A row has its scale and its zero there, and a weight's column
  // its scale and the total of its values.
  static constexpr Index kHeader = 2, kScale = -2, kZero = -1, kTotal = -1;
  // A weight's bytes are signed. A row's are unsigned, but for Arm, whose instruction takes no such pair.
#ifdef __aarch64__
  static constexpr int kLowestByte = -128;
#else
  static constexpr int kLowestByte = 0;
#endif
};

// Whether these kernels multiply by the weight's bytes.
inline bool is_int8(const Weight& weight) { return !Floating::kRounds && weight.packed_int8; }

// A weight's taps as right operands, like `Panels`. Each panel starts with its columns' headers.
class Int8Panels {
 public:
  explicit Int8Panels(const Weight& weight)
      : first_(weight.packed_int8 + Int8::kHeader * kPanel),
        panel_((Int8::kHeader + elements<Int8>(weight.c_in)) * kPanel),
        distance_(ceil_div(weight.c_out, kPanel) * panel_) {}

  RightOf<Quad> tap(Index index, Index apart = 0) const {
    return {first_ + index * distance_, kPanel, panel_, 0, apart * distance_};
  }

 private:
  const Quad* first_;
  Index panel_, distance_;
};

using QuantisedIn = Strided<const Quad>;
using QuantisedOut = Strided<Quad>;

inline QuantisedOut take_quantised(Scratch& scratch, Index rows, Index columns) {
  const Index stride = Int8::kHeader + elements<Int8>(columns);
  return {take<Quad>(scratch, rows * stride) + Int8::kHeader, stride};
}

// The steps from a range's lowest value to its highest. With half as many, two rows add up within a byte.
constexpr float kByteSteps = 254, kHalfSteps = 126;

// Quantises `terms` matrices of `rows` rows, one below the other. A product will add up their rows of one
// index, so those share a range. In `to` the matrices start `to_rows` apart. Zero stays exact, and a range
// with a value that is not finite gives results that are NaN.
void quantise(In from, Index rows, Index columns, Index terms, float steps, QuantisedOut to, Index to_rows);

// to = first_sign a + second_sign b, for rows of `kHalfSteps` that share a range. One of them may be null,
// for a row of zeros. The signs are 1 and 1, or 1 and -1 in either order.
void add_rows(const Quad* a, float first_sign, const Quad* b, float second_sign, Index columns, Quad* to);

inline LeftOf<Quad> left(QuantisedIn m, Index batch_rows = 0) {
  return {m.data, m.stride, 1, batch_rows * m.stride};
}

// As for floats, but with one term or more, which share their scales.
void multiply(LeftOf<Quad> a, RightOf<Quad> b, Result c, Extent extent);

// If not null, the same on the processor's dot product, which takes over. See dot/product.cpp.
extern void (*multiply_by_dot)(LeftOf<Quad> a, RightOf<Quad> b, Result c, Extent extent);

}  // namespace astm::ASTM_ISA
