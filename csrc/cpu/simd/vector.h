// Vectors of the instruction set that this unit is compiled for, and loops that cover any width with them.
//
// Everything in simd/ lives in that set's namespace and uses no template or inline function of the standard
// library: the linker would keep one copy for all sets, perhaps one that the processor cannot run.
#pragma once

#include "cpu/kernels.h"

namespace astm::ASTM_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

template <int Lanes, class T = float>
using Vector = typename VectorOf<T, Lanes>::type;

template <class V>
constexpr int lanes_of = sizeof(V) / sizeof(float);

// The width that takes over where too few columns are left for `lanes`.
constexpr int narrower(int lanes) { return lanes > 4 ? lanes / 2 : 1; }

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class V, class T>
inline V load(const T* from) {
  typedef V Unaligned __attribute__((aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class V, class T>
inline void store(T* to, V value) {
  typedef V Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class V>
inline V splat(float value) {
  return value - V{};
}

// The same value, which must be in a register at this point. No instruction comes of it. Without this, Clang
// merges the steps of an unrolled loop: it moves later loads up, and gives each a pointer of its own. That
// spills a tile which fills the registers. GCC keeps the steps apart by itself.
template <class T>
[[gnu::always_inline]] inline T in_register(T value) {
#ifdef __clang__
  if constexpr (sizeof(T) == sizeof(void*)) {
    asm("" : "+r"(value));
  } else {
#if defined(__x86_64__)
    asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(value));
#endif
  }
#endif
  return value;
}

template <class V>
inline void add_to(float* to, V value) {
  store(to, load<V>(to) + value);
}

template <class V>
inline void add_to(double* to, V value) {
  if constexpr (lanes_of<V> == 1) {
    *to += value;
  } else {
    // In halves: doubles that overflow a register would go through memory.
    constexpr int kHalf = lanes_of<V> / 2;
    using Doubles = Vector<kHalf, double>;
    for (int first = 0; first < lanes_of<V>; first += kHalf) {
      Doubles half{};
      for (int lane = 0; lane < kHalf; ++lane) half[lane] = value[first + lane];
      store(to + first, load<Doubles>(to + first) + half);
    }
  }
}

template <class T>
inline void clear(T* to, Index count) {
  if (count > 0) __builtin_memset(to, 0, count * sizeof(T));
}

// NaN if either is.
template <class V>
inline V maximum(V a, V b) {
  return a != a ? a : (a > b ? a : b);
}

// For x <= 0, or NaN. Tiny results are 0, so that no subnormal number slows down the products that they
// enter.
template <class V>
inline V exp_of_negative(V x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 0.6931471805599453 - kLn2High;
  const V rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const V r = x - n * kLn2High - n * kLn2Low;
  const V tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const V rest = r + r * r * (0.5f + r * (1.f / 6 + r * tail));
  Vector<lanes_of<V>, std::uint32_t> bits;
  __builtin_memcpy(&bits, &rounded, sizeof bits);
  bits <<= 23;
  V power;
  __builtin_memcpy(&power, &bits, sizeof bits);
  return x < -60.f ? V{} : power * rest + power;
}

// A minimax fit on [-9, 9], beyond which tanh rounds to 1. Its relative error in float32 is below 4e-7.
template <class V>
inline V tanh(V x) {
  const V limit = splat<V>(9);
  x = limit < x ? limit : x;
  x = -limit > x ? -limit : x;
  const V s = x * x;
  const V above = 1.f + s * (0.1338398f + s * (3.4989961e-3f + s * (2.0661266e-5f + s * 1.3419826e-8f)));
  const V below = 1.f + s * (0.467173f + s * (2.5890207e-2f + s * (3.2910387e-4f + s * 7.804731e-7f)));
  return x * above / below;
}

// Calls `f(V{}, column)` for whole vectors V, and for narrower ones down to float at the end.
template <int Lanes = kLanes, class F>
[[gnu::always_inline]] inline void each_vector(Index columns, const F& f, Index column = 0) {
  for (; column + Lanes <= columns; column += Lanes) f(Vector<Lanes>{}, column);
  if constexpr (Lanes > 1) each_vector<narrower(Lanes)>(columns, f, column);
}

constexpr Index kStripRows = 16;  // a judgement, between the two aims below

// Calls `f(V{}, column, first_row, end_row)` for a few rows at a time: enough to keep a column's constants
// and sums in registers, and few enough to walk through memory almost in order.
template <class F>
[[gnu::always_inline]] inline void each_strip(Index rows, Index columns, const F& f) {
  for (Index row = 0; row < rows; row += kStripRows) {
    each_vector(columns, [&](auto v, Index column) { f(v, column, row, min(row + kStripRows, rows)); });
  }
}

// A row-major matrix.
template <class T>
struct Strided {
  T* data;
  Index stride;

  T* at(Index row, Index column = 0) const { return data + row * stride + column; }
  Strided from(Index row, Index column = 0) const { return {at(row, column), stride}; }
  operator Strided<const T>() const { return {data, stride}; }
};

using In = Strided<const float>;
using Out = Strided<float>;

}  // namespace astm::ASTM_ISA
