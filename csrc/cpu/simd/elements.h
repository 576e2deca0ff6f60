// What the product multiplies. Tensors and statistics are always float32. An operand's neighbours along the
// product's depth make one element of 32 bits, and a format's traits say how:
//
//   Value, Element, Sum   a number in an operand, those that take the place of a float, and a register's sum
//   kRounds               whether operands lose bits; schemes that add them up first then cost accuracy
//   kScaled               whether rows and columns come with a scale, which the result must be multiplied by
//   kMostRows             of the narrowest register tile
//   kSteps                the elements along the depth that `multiply_add` can take at once
//   kSpareRegisters       that `multiply_add` needs for itself
//
// A copy of the kernels is compiled for one floating format, `Floating`. The third format is in int8.h.
#pragma once

#include "cpu/simd/vector.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace astm::ASTM_ISA {

template <class To, class From>
inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof from);
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
constexpr bool is_float = false;
template <>
inline constexpr bool is_float<float> = true;

struct Float32 {
  using Value = float;
  using Element = float;
  using Sum = float;
  static constexpr bool kRounds = false, kScaled = false;
  static constexpr int kMostRows = 8, kSteps = 1, kSpareRegisters = 0;

  template <class V>
  static V multiply_add(V a, V b, V sum) {
    return sum + a * b;
  }
};

struct BFloat16 {
  using Value = std::uint16_t;  // the upper half of a float
  using Element = std::uint32_t;
  using Sum = float;
  static constexpr bool kRounds = true, kScaled = false;
  // The instruction takes half as long again as a multiply-add, so it needs more sums to stay busy.
  static constexpr int kMostRows = kLanes > 8 ? 12 : 8, kSteps = 1, kSpareRegisters = 0;

  // The instruction VDPBF16PS, on any processor.
  template <class Elements, class V>
  static V multiply_add(Elements a, Elements b, V sum) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += bits_as<V>(a & 0xffff0000) * bits_as<V>(b & 0xffff0000);
    return sum + bits_as<V>(a << 16) * bits_as<V>(b << 16);
#endif
  }
};

#ifdef ASTM_BFLOAT16
using Floating = BFloat16;
#else
using Floating = Float32;
#endif
using Rounded = Floating::Value;
using Element = Floating::Element;

template <class Format>
constexpr Index values_per_element = sizeof(typename Format::Element) / sizeof(typename Format::Value);
constexpr Index kPerElement = values_per_element<Floating>;

// The elements that hold so many values, and the values that they have room for. A spare one is 0.
template <class Format = Floating>
constexpr Index elements(Index depth) {
  return ceil_div(depth, values_per_element<Format>);
}
constexpr Index padded_depth(Index depth) { return elements(depth) * kPerElement; }

template <class V>
using ElementsLike = Vector<lanes_of<V>, Element>;

#ifdef ASTM_BFLOAT16
// The nearest bfloat16, in the lower half of each lane. As in the instruction, a tie goes to the even one, a
// subnormal number becomes 0, and NaN stays NaN.
template <class V>
inline ElementsLike<V> rounded_bits(V value) {
  const auto bits = bits_as<ElementsLike<V>>(value), upper = bits >> 16;
  const auto nearest = (bits + 0x7fff + (upper & 1)) >> 16;
  return value != value ? upper | 0x40 : (bits & 0x7f800000) == 0 ? upper & 0x8000 : nearest;
}

template <class V>
inline ElementsLike<V> pair(V first, V second) {
  return rounded_bits(first) | rounded_bits(second) << 16;
}

template <class V>
inline void store(Rounded* to, V value) {
  if constexpr (lanes_of<V> == 1) {
    const Rounded half = rounded_bits(value);
    __builtin_memcpy(to, &half, sizeof half);
  } else {
    const auto halves = __builtin_convertvector(rounded_bits(value), Vector<lanes_of<V>, Rounded>);
    __builtin_memcpy(to, &halves, sizeof halves);
  }
}
#endif

#if defined(ASTM_BFLOAT16) && defined(__AVX512BF16__)
inline Vector<16, Element> pair(Vector<16> first, Vector<16> second) {
  constexpr Vector<32, Rounded> kInTurns = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                            8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const auto halves = bits_as<__m512i>(_mm512_cvtne2ps_pbh(second, first));
  return bits_as<Vector<16, Element>>(_mm512_permutexvar_epi16(bits_as<__m512i>(kInTurns), halves));
}

inline void store(Rounded* to, Vector<16> value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits_as<__m256i>(_mm512_cvtneps_pbh(value)));
}
#endif

}  // namespace astm::ASTM_ISA
