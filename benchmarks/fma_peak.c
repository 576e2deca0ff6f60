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
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { PRODUCTS = 4 };
#else
enum { PRODUCTS = 8 };
#endif
static Vector step_of(Vector sum, Vector x) {
#if defined(__AVX512VNNI__)
  return (Vector)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x);
#elif defined(__AVXVNNI__)
  return (Vector)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x);
#else
  __m256i first, second;  // in assembly, or these would be made only once
  __asm__ volatile("vpmaddubsw %2, %2, %0; vpmaddubsw %2, %2, %1" : "=&x"(first), "=&x"(second) : "x"(x));
  return (Vector)_mm256_add_epi32((__m256i)sum,
                                  _mm256_madd_epi16(_mm256_add_epi16(first, second), (__m256i)x));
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
