#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {
namespace {

// One vector of an affine's channels. A null affine is the identity.
template <class V>
struct Affine {
  V scale = splat<V>(1), shift{}, mean{};

  Affine(const float* affine, const Region& region, Index column) {
    if (!affine) return;
    const In rows{affine + region.column + column, region.width};
    scale = load<V>(rows.at(kScale));
    shift = load<V>(rows.at(kShift));
    mean = load<V>(rows.at(kMean));
  }

  V operator()(V x) const { return x * scale + shift; }
};

// Loads a vector, and asks for the one a strip further down: strips are too short for the hardware to notice.
template <class V>
inline V stream(In from, Index row, Index column) {
  __builtin_prefetch(from.at(row + kStripRows, column));
  return load<V>(from.at(row, column));
}

// Values at or below this are cut off. Nothing compares as below NaN.
inline float floor_of(bool relu) { return relu ? 0 : __builtin_nanf(""); }

template <class T>
void activate_rows(const float* x, const Activation& activation, bool relu, const Region& region,
                   Strided<T> to) {
  const In from = region.of(x), residual = region.of(activation.residual);
  each_strip(region.rows, region.columns, [=](auto v, Index c, Index first, Index end) {
    using V = decltype(v);
    const Affine<V> norm(activation.affine, region, c), residual_norm(activation.residual_affine, region, c);
    const V floor = splat<V>(floor_of(relu));
    for (Index row = first; row < end; ++row) {
      V sum = norm(stream<V>(from, row, c));
      if (residual.data) sum += residual_norm(stream<V>(residual, row, c));
      store(to.at(row, c), floor > sum ? floor : sum);
    }
  });
}

}  // namespace

void copy_rows(In from, Index rows, Index columns, Out to) {
  each_strip(rows, columns, [&](auto v, Index c, Index first, Index end) {
    for (Index row = first; row < end; ++row) store(to.at(row, c), stream<decltype(v)>(from, row, c));
  });
}

void clear_rows(Index rows, Index columns, Out to) {
  each_strip(rows, columns, [&](auto zero, Index c, Index first, Index end) {
    for (Index row = first; row < end; ++row) store(to.at(row, c), zero);
  });
}

void apply_activation(const float* x, const Activation& activation, bool relu, const Region& region, Out to) {
  if (!activation.affine) return copy_rows(region.of(x), region.rows, region.columns, to);
  activate_rows(x, activation, relu, region, to);
}

In activated(Scratch& scratch, const float* x, const Activation& activation, const Region& region) {
  if (!activation.affine) return region.of(x);
  const Out rows = take_matrix(scratch, region.rows, region.columns);
  apply_activation(x, activation, true, region, rows);
  return rows;
}

RoundedIn activated_rounded(Scratch& scratch, const float* x, const Activation& activation,
                            const Region& region) {
  if (!activation.affine) return rounded(scratch, region.of(x), region.rows, region.columns);
  const RoundedOut rows = take_rounded(scratch, region.rows, region.columns);
  activate_rows(x, activation, true, region, rows);
  return rows;
}

void apply_gradient(const Gradient& gradient, float weight, const Region& region, Out to) {
  const In grad = region.of(gradient.grad), raw = region.of(gradient.raw);
  if (!gradient.sums) return copy_rows(grad, region.rows, region.columns, to);
  const In sums{gradient.sums + region.column, region.width};
  each_strip(region.rows, region.columns, [&](auto v, Index c, Index first, Index end) {
    using V = decltype(v);
    const V grad_term = load<V>(sums.at(kGradTerm, c)), raw_term = weight * load<V>(sums.at(kRawTerm, c));
    const V constant = weight * load<V>(sums.at(kConstantTerm, c));
    for (Index row = first; row < end; ++row) {
      const V correction = raw_term * stream<V>(raw, row, c) + constant;
      store(to.at(row, c), grad_term * stream<V>(grad, row, c) + correction);
    }
  });
}

Epilogue::Epilogue(Scratch& scratch, Index part, Index channels, const Activation& after, float* out,
                   float* moments)
    : channels_(channels), after_(after), out_(out), moments_(moments) {
  if (!moments) return;
  moments_ += part * 3 * channels;
  clear(centre_ = take(scratch, channels), channels);
  clear(sums_ = take<double>(scratch, 2 * channels), 2 * channels);
}

void Epilogue::finish(const Region& region, float weight) {
  const Out tile = region.of(out_);
  if (after_.affine) apply_activation(out_, after_, true, region, tile);
  if (!moments_) return;
  if (count_ == 0) {
    each_strip(region.rows, channels_, [&](auto sum, Index c, Index first, Index end) {
      for (Index row = first; row < end; ++row) sum += load<decltype(sum)>(tile.at(row, c));
      add_to(centre_ + c, sum / float(region.rows));
    });
  }
  each_strip(region.rows, channels_, [&](auto sum, Index c, Index first, Index end) {
    using V = decltype(sum);
    const V centre = load<V>(centre_ + c);
    V squares{};
    for (Index row = first; row < end; ++row) {
      const V deviation = load<V>(tile.at(row, c)) - centre;
      sum += deviation;
      squares += deviation * deviation;
    }
    add_to(sums_ + c, weight * sum);
    add_to(sums_ + channels_ + c, weight * squares);
  });
  count_ += double(weight) * region.rows;
}

Epilogue::~Epilogue() {
  if (!moments_) return;
  for (Index c = 0; c < channels_; ++c) {
    const double shift = count_ == 0 ? 0 : sums_[c] / count_,
                 squares = sums_[channels_ + c] - shift * sums_[c];
    moments_[c] = count_;
    moments_[channels_ + c] = centre_[c] + shift;
    moments_[2 * channels_ + c] = squares < 0 ? 0 : squares;
  }
}

InputEpilogue::InputEpilogue(Scratch& scratch, Index parts, Index channels, const float* x,
                             const Activation& activation, const InputGradient& dx)
    : channels_(channels), x_(x), activation_(activation), dx_(dx), sums_(scratch, parts, 3 * channels) {}

void InputEpilogue::finish(Index part, In grad, bool relu, const Region& region) const {
  if (!activation_.affine) return;
  const In x = region.of(x_), residual = region.of(activation_.residual);
  const Out dx = region.of(dx_.grad);
  const Strided<double> sums{sums_.of(part) + region.column, channels_};
  each_strip(region.rows, region.columns, [&](auto sum, Index c, Index first, Index end) {
    using V = decltype(sum);
    const Affine<V> norm(activation_.affine, region, c),
        residual_norm(activation_.residual_affine, region, c);
    const V floor = splat<V>(floor_of(relu));
    V with_x{}, with_residual{};
    for (Index row = first; row < end; ++row) {
      const V raw = stream<V>(x, row, c), other = residual.data ? stream<V>(residual, row, c) : V{};
      const V incoming = stream<V>(grad, row, c);
      const V g = norm(raw) + residual_norm(other) <= floor ? V{} : incoming;
      store(dx.at(row, c), g);
      sum += g;
      with_x += g * (raw - norm.mean);
      with_residual += g * (other - residual_norm.mean);
    }
    add_to(sums.at(0, c), sum);
    add_to(sums.at(1, c), with_x);
    if (activation_.residual_affine) add_to(sums.at(2, c), with_residual);
  });
}

void InputEpilogue::write_sums() const {
  const auto write = [&](In affine, Index row, Out out) {
    for (Index c = 0; affine.data && c < channels_; ++c) {
      const double scale = *affine.at(kScale, c), rstd = *affine.at(kRstd, c);
      const double dbeta = sums_.total(c), dgamma = sums_.total(row * channels_ + c) * rstd;
      const double factor = -scale * *affine.at(kInvCount, c), raw_term = factor * rstd * dgamma;
      *out.at(kDGamma, c) = dgamma;
      *out.at(kDBeta, c) = dbeta;
      *out.at(kGradTerm, c) = scale;
      *out.at(kRawTerm, c) = raw_term;
      *out.at(kConstantTerm, c) = factor * dbeta - raw_term * *affine.at(kMean, c);
    }
  };
  write({activation_.affine, channels_}, 1, {dx_.sums, channels_});
  write({activation_.residual_affine, channels_}, 2, {dx_.residual_sums, channels_});
}

}  // namespace astm::ASTM_ISA
