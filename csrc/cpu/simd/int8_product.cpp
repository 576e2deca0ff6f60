// The product of bytes on a processor without a dot product. Two neighbours' products add up in 16 bits,
// which the weights are scaled to fit.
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
#if defined(__AVX2__)
  static constexpr int kSpareRegisters = 2;

  template <class V>
  static V multiply_add(V a, V b, V sum) {
    if constexpr (lanes_of<V> == 4) {
      return sum + V(_mm_madd_epi16(_mm_maddubs_epi16(__m128i(a), __m128i(b)), _mm_set1_epi16(1)));
    } else if constexpr (lanes_of<V> == 8) {
      return sum + V(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)), _mm256_set1_epi16(1)));
    } else {
      return sum + V(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)), _mm512_set1_epi16(1)));
    }
  }
#else
  static constexpr int kSpareRegisters = 5;

  static Vector<4, Quad> multiply_add(Vector<4, Quad> a, Vector<4, Quad> b, Vector<4, Quad> sum) {
    using Bits = Vector<8, std::uint16_t>;  // their products may wrap around
    const auto high = [](auto bytes, bool is_signed) {
      return is_signed ? Bits(Vector<8, std::int16_t>(bytes) >> 8) : Bits(bytes) >> 8;
    };
    constexpr bool kSigned = kLowestByte < 0;
    const Bits pairs =
        high(Bits(a) << 8, kSigned) * high(Bits(b) << 8, true) + high(a, kSigned) * high(b, true);
#ifdef __aarch64__
    return vpadalq_s16(sum, int16x8_t(pairs));
#else
    return sum + (Vector<4, Quad>(Vector<4, std::uint32_t>(pairs) << 16) >> 16) +
           (Vector<4, Quad>(pairs) >> 16);
#endif
  }
#endif
};

}  // namespace

void (*multiply_by_dot)(LeftOf<Quad>, RightOf<Quad>, Result, Extent) = nullptr;

void multiply(LeftOf<Quad> a, RightOf<Quad> b, Result c, Extent extent) {
  if (const auto by_dot = multiply_by_dot) return by_dot(a, b, c, extent);
  if constexpr (!Floating::kRounds) multiply_in<Int8InPairs>({a, b, c, extent, Prefetch::current()});
}

}  // namespace astm::ASTM_ISA
