#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {
namespace {

// One vector of an affine's channels. A null affine is the identity.
template <class V>
struct Affine {
  V scale = splat<V>(1), shift{}, mean{};

  template <class Lanes>
  Affine(Lanes lanes, const float* affine, const Region& region, Index column) {
    if (!affine) return;
    const In rows{affine + region.column + column, region.width};
    scale = lanes.load(rows.at(kScale));
    shift = lanes.load(rows.at(kShift));
    mean = lanes.load(rows.at(kMean));
  }

  V operator()(V x) const { return x * scale + shift; }
};

// Loads a vector, and asks for the one a strip further down: strips are too short for the hardware to notice.
template <class Lanes>
inline auto stream(Lanes lanes, In from, Index row, Index column) {
  __builtin_prefetch(from.at(row + kStripRows, column));
  return lanes.load(from.at(row, column));
}

// Values at or below this are cut off. Nothing compares as below NaN.
inline float floor_of(bool relu) { return relu ? 0 : __builtin_nanf(""); }

// The values of a region, in the form that `fill_rows` takes: as they are, activated, or as a gradient.
auto plain_values(In from) {
  return [=](auto lanes, Index c) { return [=](Index row) { return stream(lanes, from, row, c); }; };
}

auto activated_values(const float* x, const Activation& activation, bool relu, const Region& region) {
  const In from = region.of(x), residual = region.of(activation.residual);
  return [=](auto lanes, Index c) {
    using V = decltype(lanes.zero());
    const Affine<V> norm(lanes, activation.affine, region, c),
        residual_norm(lanes, activation.residual_affine, region, c);
    const V floor = splat<V>(floor_of(relu));
    return [=](Index row) {
      V sum = norm(stream(lanes, from, row, c));
      if (residual.data) sum += residual_norm(stream(lanes, residual, row, c));
      return floor > sum ? floor : sum;
    };
  };
}

auto gradient_values(const Gradient& gradient, float weight, const Region& region) {
  const In grad = region.of(gradient.grad), raw = region.of(gradient.raw);
  const In sums{gradient.sums + region.column, region.width};
  return [=](auto lanes, Index c) {
    using V = decltype(lanes.zero());
    const V grad_term = lanes.load(sums.at(kGradTerm, c)),
            raw_term = weight * lanes.load(sums.at(kRawTerm, c));
    const V constant = weight * lanes.load(sums.at(kConstantTerm, c));
    return [=](Index row) {
      const V correction = raw_term * stream(lanes, raw, row, c) + constant;
      return grad_term * stream(lanes, grad, row, c) + correction;
    };
  };
}

}  // namespace

void copy_rows(In from, Index rows, Index columns, Out to) {
  fill_rows(rows, columns, to, plain_values(from));
}

void clear_rows(Index rows, Index columns, Out to) {
  each_strip_of_lanes(rows, columns, [&](auto lanes, Index c, Index first, Index end) {
    for (Index row = first; row < end; ++row) lanes.store(to.at(row, c), lanes.zero());
  });
}

void apply_activation(const float* x, const Activation& activation, bool relu, const Region& region, Out to) {
  if (!activation.affine) return copy_rows(region.of(x), region.rows, region.columns, to);
  fill_rows(region.rows, region.columns, to, activated_values(x, activation, relu, region));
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
  fill_rows(region.rows, region.columns, rows, activated_values(x, activation, true, region));
  return rows;
}

PairedIn activated_paired(Scratch& scratch, const float* x, const Activation& activation,
                          const Region& region, Index joints) {
  const auto make = [&](const auto& values) {
    return make_operand<false>(scratch, region.rows, joints, region.columns, values).pairs;
  };
  return activation.affine ? make(activated_values(x, activation, true, region))
                           : make(plain_values(region.of(x)));
}

void apply_gradient(const Gradient& gradient, float weight, const Region& region, Out to) {
  if (!gradient.sums) return copy_rows(region.of(gradient.grad), region.rows, region.columns, to);
  fill_rows(region.rows, region.columns, to, gradient_values(gradient, weight, region));
}

Operand gradient_operand(Scratch& scratch, const Gradient& gradient, float weight, const Region& region,
                         Index joints) {
  const auto make = [&](const auto& values) {
    return make_operand<true>(scratch, region.rows, joints, region.columns, values);
  };
  return gradient.sums ? make(gradient_values(gradient, weight, region))
                       : make(plain_values(region.of(gradient.grad)));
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
  each_strip_of_lanes(region.rows, region.columns, [&](auto lanes, Index c, Index first, Index end) {
    using V = decltype(lanes.zero());
    const Affine<V> norm(lanes, activation_.affine, region, c),
        residual_norm(lanes, activation_.residual_affine, region, c);
    const V floor = splat<V>(floor_of(relu));
    V sum{}, with_x{}, with_residual{};
    for (Index row = first; row < end; ++row) {
      const V raw = stream(lanes, x, row, c), other = residual.data ? stream(lanes, residual, row, c) : V{};
      const V incoming = stream(lanes, grad, row, c);
      const V g = norm(raw) + residual_norm(other) <= floor ? V{} : incoming;
      lanes.store(dx.at(row, c), g);
      sum += g;
      with_x += g * (raw - norm.mean);
      with_residual += g * (other - residual_norm.mean);
    }
    lanes.add_to(sums.at(0, c), sum);
    lanes.add_to(sums.at(1, c), with_x);
    if (activation_.residual_affine) lanes.add_to(sums.at(2, c), with_residual);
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
