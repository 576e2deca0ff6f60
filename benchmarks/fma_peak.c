// The rate of independent multiply-adds in registers, which no kernel can beat. Built for this machine only.

#include <omp.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 16 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#ifdef BFLOAT16
#include <immintrin.h>
enum { PRODUCTS = 2 };  // in each lane
static Vector step_of(Vector sum, Vector x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); }
#elif defined(INT8)
#include <immintrin.h>
enum { PRODUCTS = 4 };
static Vector step_of(Vector sum, Vector x) {
#if defined(__AVX512VNNI__)
  return (Vector)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x);
#elif defined(__AVXVNNI__)
  return (Vector)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x);
#else
  __asm__ volatile("" : "+x"(x));  // or the product would be made only once
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)x, (__m256i)x);
  return (Vector)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(pairs, (__m256i)x));
#endif
}
#else
enum { PRODUCTS = 1 };
static Vector step_of(Vector sum, Vector x) { return sum * x + x; }
#endif

static volatile float seed = 0.5f;
Vector sink;  // Visible from outside, so that the compiler cannot drop the work.

double gflops(int threads, long steps) {
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  {
    const Vector factor = (Vector){0} + seed;
    Vector chains[CHAINS];
    for (int i = 0; i < CHAINS; ++i) chains[i] = factor + (float)i;
    for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
      for (int i = 0; i < CHAINS; ++i) chains[i] = step_of(chains[i], factor);
    }
    for (int i = 1; i < CHAINS; ++i) chains[0] += chains[i];
#pragma omp critical
    sink += chains[0];
  }
  return 2e-9 * PRODUCTS * LANES * CHAINS * steps * threads / (omp_get_wtime() - start);
}
