// Rows of floats as the left operand of a product of bytes.
#include "cpu/simd/int8.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace astm::ASTM_ISA {
namespace {

template <class V>
inline V larger(V a, V b) {
  return a > b ? a : b;
}

template <class T, class V>
inline T largest_lane(V value) {
  if constexpr (lanes_of<V> == 1) {
    return value;
  } else {
    struct Halves {
      Vector<lanes_of<V> / 2, T> first, second;
    };
    const auto halves = bits_as<Halves>(value);
    return largest_lane<T>(larger(halves.first, halves.second));
  }
}

// The bits of a whole vector, or else those of the largest lane in all lanes.
template <class T, class V>
inline Vector<kLanes, T> in_all_lanes(V value) {
  const auto bits = bits_as<Vector<lanes_of<V>, T>>(value);
  if constexpr (lanes_of<V> == kLanes) {
    return bits;
  } else {
    return Vector<kLanes, T>{} + largest_lane<T>(bits);
  }
}

// `each_lanes` for work that may be done twice: a row's last vector overlaps the one before it.
template <class F>
[[gnu::always_inline]] inline void each_overlapping(Index columns, const F& f) {
  if (columns < kLanes) return each_lanes(columns, f);
#pragma GCC unroll 2
  for (Index column = 0; column + kLanes < columns; column += kLanes) f(AllLanes<Vector<kLanes>>{}, column);
  f(AllLanes<Vector<kLanes>>{}, columns - kLanes);
}

// Adding it leaves a small number's nearest whole one in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Stores the lowest byte of each lane. Left alone, GCC would move them one by one.
inline void store_bytes(AllLanes<float>, char* to, float value) { *to = char(bits_as<std::uint32_t>(value)); }

inline void store_bytes(AllLanes<Vector<4>>, char* to, Vector<4> value) {
  const auto halves =
      __builtin_convertvector(bits_as<Vector<4, std::uint32_t>>(value), Vector<4, std::uint16_t>);
  const auto bytes = __builtin_convertvector(halves, Vector<4, std::uint8_t>);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

#ifdef __AVX2__
inline void store_bytes(AllLanes<Vector<8>>, char* to, Vector<8> value) {
  const __m256i fours = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
  const __m256i eight = _mm256_permutevar8x32_epi32(fours, _mm256_set1_epi64x(4LL << 32));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(eight));
}
#endif

#ifdef __AVX512F__
inline void store_bytes(AllLanes<Vector<16>>, char* to, Vector<16> value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(value)));
}

inline void store_bytes(SomeLanes lanes, char* to, Vector<16> value) {
  _mm_mask_storeu_epi8(to, lanes.mask, _mm512_maskz_cvtepi32_epi8(lanes.mask, __m512i(value)));
}
#endif

// The rows whose ranges are found together, so that they are still in L1 when they are converted.
constexpr Index kStrip = 32;

void quantise_strip(In from, Index rows, Index columns, Index terms, Index from_rows, float steps,
                    QuantisedOut to, Index to_rows) {
  float highest[kStrip] = {}, lowest[kStrip] = {}, scales[kStrip], inverses[kStrip], shifts[kStrip];
  for (Index row = 0; row < rows; ++row) {
    // Floats are compared by their bits, in which order NaN comes last: as signed numbers for the highest,
    // and as unsigned ones for the lowest. Both start from 0.
    Vector<kLanes, std::int32_t> high{};
    auto low = Vector<kLanes, std::uint32_t>{} + 0x80000000;
    for (Index term = 0; term < terms; ++term) {
      const float* values = from.at(term * from_rows + row);
      each_overlapping(columns, [&](auto lanes, Index c) __attribute__((always_inline)) {
        high = larger(high, in_all_lanes<std::int32_t>(lanes.load(values + c)));
        low = larger(low, in_all_lanes<std::uint32_t>(lanes.load(values + c)));
      });
    }
    highest[row] = bits_as<float>(largest_lane<std::int32_t>(high));
    lowest[row] = bits_as<float>(largest_lane<std::uint32_t>(low));
  }
  for (Index row = 0; row < kStrip; row += kLanes) {
    using V = Vector<kLanes>;
    constexpr float kNarrowestRange =
        1e-20f;  // keeps its inverse finite, and its results from being subnormal
    const V low = load<V>(lowest + row), range = load<V>(highest + row) - low + kNarrowestRange;
    const V inverse = steps / range;
    store(scales + row, range / steps + 0 * range);  // which is NaN for an infinite range
    store(inverses + row, inverse);
    // The quarter keeps the lowest value from rounding to the byte below.
    store(shifts + row, (0.25f - low * inverse) + (kRounder + Int8::kLowestByte));
  }
  for (Index term = 0; term < terms; ++term) {
    for (Index row = 0; row < rows; ++row) {
      const float *values = from.at(term * from_rows + row), inverse = inverses[row], shift = shifts[row];
      Quad* const quads = to.at(term * to_rows + row);
      quads[Int8::kScale] = bits_as<Quad>(scales[row]);
      quads[Int8::kZero] = bits_as<Quad>(shift - kRounder);
      each_overlapping(columns, [=](auto lanes, Index c) {
        store_bytes(lanes, reinterpret_cast<char*>(quads) + c, lanes.load(values + c) * inverse + shift);
      });
    }
  }
}

}  // namespace

void quantise(In from, Index rows, Index columns, Index terms, float steps, QuantisedOut to, Index to_rows) {
  for (Index row = 0; row < rows; row += kStrip) {
    quantise_strip(from.from(row), min(kStrip, rows - row), columns, terms, rows, steps, to.from(row),
                   to_rows);
  }
}

// Bytes below 128 add up four at a time, with no carry from one to the next.
void add_rows(const Quad* a, float first_sign, const Quad* b, float second_sign, Index columns, Quad* to) {
  constexpr std::uint32_t kEachByte = 0x01010101, kFlip = kEachByte * -Int8::kLowestByte;
  if (first_sign < 0) return add_rows(b, second_sign, a, first_sign, columns, to);
  const Quad* known = a ? a : b;
  const float zero = bits_as<float>(known[Int8::kZero]) - Int8::kLowestByte;
  const std::uint32_t zeros = kEachByte * (bits_as<std::uint32_t>(zero + kRounder) & 0xff);
  const std::uint32_t negate = second_sign < 0 ? kEachByte * 127 : 0;  // 127 - byte, by exclusive or
  to[Int8::kScale] = known[Int8::kScale];
  to[Int8::kZero] = bits_as<Quad>((negate ? 127 : 2 * zero) + Int8::kLowestByte);
  const Index quads = elements<Int8>(columns);
  each_vector(quads, [=](auto v, Index i) {
    using V = Vector<lanes_of<decltype(v)>, std::uint32_t>;
    const auto unsigned_bytes = [=](const Quad* row) { return row ? load<V>(row + i) ^ kFlip : V{} + zeros; };
    store(to + i, V((unsigned_bytes(a) + (unsigned_bytes(b) ^ negate)) ^ kFlip));
  });
}

}  // namespace astm::ASTM_ISA
