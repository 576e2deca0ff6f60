// BatchNorm's small step between two kernels: moments in, an affine and running statistics out.
#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"

namespace astm {
namespace {

struct Merged {
  double count = 0, mean = 0, squares = 0;
};

Merged merge(const float* moments, Index parts, Index channels) {
  Merged all;
  for (Index part = 0; part < parts; ++part, moments += 3 * channels) {
    const double count = moments[0], step = moments[channels] - all.mean;
    if (count == 0) continue;
    const double share = count / (all.count + count);
    all.squares += moments[2 * channels] + step * step * all.count * share;
    all.mean += step * share;
    all.count += count;
  }
  return all;
}

}  // namespace

void norm_affine(const float* moments, Index parts, Index channels, Norm norm, double momentum, double eps,
                 float* affine) {
  for (Index c = 0; c < channels; ++c) {
    double rows[] = {1, 0, 0, 1, 0};
    if (c < norm.covered) {
      const double bias = norm.bias ? norm.bias[c] : 0;
      double variance = 0;
      if (!moments) {
        rows[kMean] = norm.running_mean[c] - bias;
        variance = norm.running_var[c];
      } else if (const Merged all = merge(moments + c, parts, channels); all.count > 0) {
        rows[kMean] = all.mean;
        rows[kInvCount] = 1 / all.count;
        variance = all.squares / all.count;
        if (norm.running_mean) {
          const double unbiased = all.squares / std::max(all.count - 1, 1.0);
          norm.running_mean[c] = (1 - momentum) * norm.running_mean[c] + momentum * (all.mean + bias);
          norm.running_var[c] = (1 - momentum) * norm.running_var[c] + momentum * unbiased;
        }
      }
      rows[kRstd] = 1 / std::sqrt(variance + eps);
      rows[kScale] = norm.gamma[c] * rows[kRstd];
      rows[kShift] = (norm.beta ? norm.beta[c] : 0) - rows[kMean] * rows[kScale];
    }
    for (Index row = kScale; row <= kInvCount; ++row) affine[row * channels + c] = rows[row];
  }
  if (moments && norm.steps) ++*norm.steps;
}

}  // namespace astm
