// The product of bytes on a processor without a dot product. Two neighbours' products add up in 16 bits, and
// with them those of the next element. The weights are scaled so that these sums fit.
#include "cpu/simd/int8.h"
#include "cpu/simd/register_tiles.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace astm::ASTM_ISA {
namespace {

struct Int8InPairs : Int8 {
  static constexpr int kSteps = 2, kSpareRegisters = 2;

  template <class V>
  using Halves = Vector<2 * lanes_of<V>, std::uint16_t>;  // on their way to a sum they may wrap around

  // Each two neighbours' sum of products.
  template <class V>
  static Halves<V> pairs(V a, V b) {
#ifdef __AVX2__
    if constexpr (lanes_of<V> == 4) {
      return Halves<V>(_mm_maddubs_epi16(__m128i(a), __m128i(b)));
    } else if constexpr (lanes_of<V> == 8) {
      return Halves<V>(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
    } else {
      return Halves<V>(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
    }
#else
    const auto high = [](auto bytes, bool is_signed) {
      return is_signed ? Halves<V>(Vector<8, std::int16_t>(bytes) >> 8) : Halves<V>(bytes) >> 8;
    };
    constexpr bool kSigned = kLowestByte < 0;
    return high(Halves<V>(a) << 8, kSigned) * high(Halves<V>(b) << 8, true) +
           high(a, kSigned) * high(b, true);
#endif
  }

  // Adds each lane's two halves to its sum.
  template <class V>
  static V add(Halves<V> halves, V sum) {
#if defined(__AVX2__)
    if constexpr (lanes_of<V> == 4) {
      return sum + V(_mm_madd_epi16(__m128i(halves), _mm_set1_epi16(1)));
    } else if constexpr (lanes_of<V> == 8) {
      return sum + V(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
    } else {
      return sum + V(_mm512_madd_epi16(__m512i(halves), _mm512_set1_epi16(1)));
    }
#elif defined(__aarch64__)
    return vpadalq_s16(sum, int16x8_t(halves));
#else
    return sum + (V(Vector<4, std::uint32_t>(halves) << 16) >> 16) + (V(halves) >> 16);
#endif
  }

  template <class V>
  static V multiply_add(V a, V b, V sum) {
    return add(pairs(a, b), sum);
  }

  template <class V>
  static V multiply_add(V a, V b, V next_a, V next_b, V sum) {
    return add(pairs(a, b) + pairs(next_a, next_b), sum);
  }
};

}  // namespace

void (*multiply_by_dot)(LeftOf<Quad>, RightOf<Quad>, Result, Extent) = nullptr;

void multiply(LeftOf<Quad> a, RightOf<Quad> b, Result c, Extent extent) {
  if (const auto by_dot = multiply_by_dot) return by_dot(a, b, c, extent);
  if constexpr (!Floating::kRounds) multiply_in<Int8InPairs>({a, b, c, extent, Prefetch::current()});
}

}  // namespace astm::ASTM_ISA
