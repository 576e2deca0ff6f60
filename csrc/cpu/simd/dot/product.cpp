// The product of bytes on VNNI or NEON's dot product. Only this unit is compiled with those, and it joins the
// kernels of the instruction set that they extend.
#include "cpu/simd/int8.h"
#include "cpu/simd/register_tiles.h"

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

namespace astm::ASTM_ISA {
namespace {

struct Int8ByDot : Int8 {
  static constexpr int kSteps = 1, kSpareRegisters = 0;

  template <class V>
  static V multiply_add(V a, V b, V sum) {
#if defined(__aarch64__)
    return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
#elif defined(__AVX512F__)
    return V(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
    if constexpr (lanes_of<V> == 4) {
      return V(_mm_dpbusd_avx_epi32(__m128i(sum), __m128i(a), __m128i(b)));
    } else {
      return V(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
    }
#endif
  }
};

void by_dot(LeftOf<Quad> a, RightOf<Quad> b, Result c, Extent extent) {
  multiply_in<Int8ByDot>({a, b, c, extent, Prefetch::current()});
}

}  // namespace

void use_dot(bool wanted) { multiply_by_dot = wanted ? by_dot : nullptr; }

}  // namespace astm::ASTM_ISA
