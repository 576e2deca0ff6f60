// The feature kernel on a CPU: a team is one thread, and the cells of a row are its SIMD lanes.
#include "high_order_features.h"

#include "cpu/runtime.h"

namespace astm::features::ASTM_ISA {
namespace {

struct Thread {
  template <class F>
  [[gnu::flatten]] void each(int rows, int columns, F f) const {
    for (int row = 0; row < rows; ++row) {
#pragma omp simd
      for (int column = 0; column < columns; ++column) f(row, column);
    }
  }

  template <class F>
  float mean(int64_t rows, int columns, F f) const {
    double total = 0, count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      float sum = 0;
      int seen = 0;
      for (int column = 0; column < columns; ++column) {
        const float value = f(row, column);
        sum += or_zero(value);
        seen += value == value;
      }
      total += sum;
      count += seen;
    }
    return count ? total / count : NAN;
  }

  template <class F>
  int64_t max(int64_t n, F f) const {
    int64_t best = 0;
    for (int64_t i = 0; i < n; ++i) {
      if (const int64_t value = f(i); value > best) best = value;
    }
    return best;
  }

  void sync() const {}
};

}  // namespace

void launch(const Params& params, int, uintptr_t) {
  parallel(params.teams, [&](Index rank) { run(params, Thread{}, rank); });
}

}  // namespace astm::features::ASTM_ISA
