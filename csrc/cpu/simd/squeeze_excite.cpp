// A body's gate is one more affine for its rows, so the kernel reads them twice and writes them once.
#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {
namespace {

// Output `index` of a linear layer.
float linear(const float* weight, const float* bias, Index index, const float* x, Index size) {
  float sum = bias ? bias[index] : 0;
  for (Index i = 0; i < size; ++i) sum += weight[index * size + i] * x[i];
  return sum;
}

float sigmoid(float x) {
  const float power = exp_of_negative(x > 0 ? -x : x);
  return (x > 0 ? 1 : power) / (1 + power);
}

}  // namespace

// A unit of work is a body.
void squeeze_excite(Batch batch, Index channels, const float* x, const float* affine, Gate gate, float* out) {
  const Slice all{batch.frames, batch.joints, channels};
  const auto scale = [&](Index c) { return affine ? affine[kScale * channels + c] : 1; };
  const auto shift = [&](Index c) { return affine ? affine[kShift * channels + c] : 0; };
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    double* const sums = take<double>(scratch, channels);
    float *const mean = take(scratch, channels), *const hidden = take(scratch, gate.hidden);
    const Out gated{take(scratch, (kInvCount + 1) * channels), channels};
    clear(gated.data, (kInvCount + 1) * channels);
    for (Tiles bodies(batch, part, 1, 1); bodies.next();) {
      const Region region = all.region(bodies->body, {0, batch.frames});
      const In rows = region.of(x);
      clear(sums, channels);
      each_strip(region.rows, channels, [&](auto sum, Index c, Index first, Index end) {
        for (Index row = first; row < end; ++row) sum += load<decltype(sum)>(rows.at(row, c));
        add_to(sums + c, sum);
      });
      for (Index c = 0; c < channels; ++c) mean[c] = sums[c] / region.rows * scale(c) + shift(c);
      for (Index h = 0; h < gate.hidden; ++h) {
        hidden[h] = maximum(linear(gate.squeeze, gate.squeeze_bias, h, mean, channels), 0.f);
      }
      for (Index c = 0; c < channels; ++c) {
        const float factor = sigmoid(linear(gate.excite, gate.excite_bias, c, hidden, gate.hidden));
        *gated.at(kScale, c) = factor * scale(c);
        *gated.at(kShift, c) = factor * shift(c);
      }
      apply_activation(x, {gated.data, nullptr, nullptr}, false, region, region.of(out));
    }
  });
}

}  // namespace astm::ASTM_ISA
