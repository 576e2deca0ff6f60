// Unstrided convolutions of 3, 9, 15, ... taps, in two thirds of the multiplications: Winograd's F(2, 3).
//
// For three taps g0, g1, g2 and the frames d0 to d3 that a pair of output frames reads, the products are
//   m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2
//   m3 = (d1 - d3) g2    m2 = (d2 - d1) (g0 - g1 + g2) / 2
// and the pair is m0 + m1 + m2 and m1 - m2 - m3. A longer kernel sums each product over its groups of three.
#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

// For each pair p of frames, `first_sign` times frame 2p + first plus `second_sign` times frame 2p + second.
struct Sum {
  Index first, second;
  float first_sign, second_sign;

  Sum shifted(Index frames) const { return {first + frames, second + frames, first_sign, second_sign}; }
};

// What each product reads, and how the pair takes it up.
constexpr Index kProducts = 4;
constexpr Sum kReads[kProducts] = {{0, 2, 1, -1}, {1, 2, 1, 1}, {1, 2, -1, 1}, {1, 3, 1, -1}};
constexpr Sum kWrites[kProducts] = {{0, 1, 1, 0}, {0, 1, 1, 1}, {0, 1, 1, -1}, {0, 1, 0, -1}};

// Writes the sum for the pairs, or for those that reach any of the frames, and returns which.
Span add_up(const Frames& from, Sum sum, Span pairs, Out to, bool skip_zeros) {
  const auto is_zero = [&](Index pair) {
    return !from.at(2 * pair + sum.first, 0) && !from.at(2 * pair + sum.second, 0);
  };
  while (skip_zeros && pairs.size() > 0 && is_zero(pairs.begin)) ++pairs.begin;
  while (skip_zeros && pairs.size() > 0 && is_zero(pairs.end - 1)) --pairs.end;
  for (Index pair = pairs.begin; pair < pairs.end; ++pair) {
    for (Index joint = 0; joint < from.joints; ++joint) {
      const float* a = sum.first_sign != 0 ? from.at(2 * pair + sum.first, joint) : nullptr;
      const float* b = sum.second_sign != 0 ? from.at(2 * pair + sum.second, joint) : nullptr;
      float* row = to.at((pair - pairs.begin) * from.joints + joint);
      each_vector(from.columns, [&](auto v, Index i) {
        if (a) v = sum.first_sign * load<decltype(v)>(a + i);
        if (b) v += sum.second_sign * load<decltype(v)>(b + i);
        store(row + i, v);
      });
    }
  }
  return pairs;
}

// The right operands of the products, made from packed taps. `reversed` takes the taps from last to first.
class Factors {
 public:
  Factors() = default;
  Factors(Scratch& scratch, const Panels& taps, Index count, bool reversed, Index threads)
      : taps_(taps), sums_(taps), groups_(count / 3), reversed_(reversed) {
    const Index size = taps.distance;
    float* sums = take(scratch, 2 * groups_ * size);
    sums_.data = sums;
    parallel(threads, [&](Index part) {
      const Span mine = share(size, threads, part);
      for (Index group = 0; group < groups_; ++group) {
        const float *g0 = tap(group, 0).data, *g1 = tap(group, 1).data, *g2 = tap(group, 2).data;
        each_vector(mine.size(), [&](auto v, Index i) {
          using V = decltype(v);
          const Index at = mine.begin + i;
          const V outer = load<V>(g0 + at) + load<V>(g2 + at), middle = load<V>(g1 + at);
          store(sums + 2 * group * size + at, 0.5f * (outer + middle));
          store(sums + (2 * group + 1) * size + at, 0.5f * (outer - middle));
        });
      }
    });
  }

  Index groups() const { return groups_; }
  Right of(Index group, Index product) const {
    return product % 3 == 0 ? tap(group, product / 3 * 2) : sums_.tap(2 * group + product - 1);
  }

 private:
  Right tap(Index group, Index index) const {
    return taps_.tap(reversed_ ? 3 * (groups_ - group) - 1 - index : 3 * group + index);
  }

  Panels taps_{}, sums_{};
  Index groups_ = 0;
  bool reversed_ = false;
};

Sum reads(Index product, Index group, Index groups) {
  return kReads[product].shifted(3 * group - 3 * groups / 2);
}

Span frames_of(Span pairs, Index frames) { return {2 * pairs.begin, min(2 * pairs.end, frames)}; }

// Writes the frames `span`, which begins with a pair, of the convolution of `x`.
void convolve_pairs(const Frames& x, const Factors& factors, Span span, Index columns, Out out) {
  const Span pairs{span.begin / 2, ceil_div(span.end, 2)};
  const Index joints = x.joints, groups = factors.groups();
  Scratch scratch;
  const Out summed = take_matrix(scratch, pairs.size() * joints, x.columns);
  const Out result = take_matrix(scratch, pairs.size() * joints, columns);
  // Product 1 and the middle group come first: they reach everything, so they overwrite where the others add.
  for (Index step = 0; step < kProducts; ++step) {
    const Index product = (step + 1) % kProducts;
    for (Index turn = 0; turn < groups; ++turn) {
      const Index group = (groups / 2 + turn) % groups;
      const Span some = add_up(x, reads(product, group, groups), pairs, summed, turn > 0);
      multiply(left(summed), factors.of(group, product),
               into(result.from((some.begin - pairs.begin) * joints), turn > 0),
               {some.size() * joints, columns, x.columns});
    }
    for (Index frame = 0; frame < span.size(); ++frame) {
      const float sign = frame % 2 ? kWrites[product].second_sign : kWrites[product].first_sign;
      for (Index joint = 0; sign != 0 && joint < joints; ++joint) {
        const float* from = result.at(frame / 2 * joints + joint);
        float* to = out.at(frame * joints + joint);
        each_vector(columns, [&](auto v, Index i) {
          if (step > 0) v = load<decltype(v)>(to + i);
          store(to + i, v + sign * load<decltype(v)>(from + i));
        });
      }
    }
  }
}

// Adds the pairs' share to the gradients of the factors, each (C_out, C_in).
void add_factor_gradients(const Frames& dy, const Frames& x, Span pairs, Index groups, float* gradients) {
  const Index joints = x.joints;
  Scratch scratch;
  const Out dresult = take_matrix(scratch, pairs.size() * joints, dy.columns);
  const Out summed = take_matrix(scratch, pairs.size() * joints, x.columns);
  for (Index product = 0; product < kProducts; ++product) {
    add_up(dy, kWrites[product], pairs, dresult, false);
    for (Index group = 0; group < groups; ++group) {
      const Span some = add_up(x, reads(product, group, groups), pairs, summed, true);
      if (some.size() == 0) continue;
      float* to = gradients + (group * kProducts + product) * dy.columns * x.columns;
      multiply(transposed(dresult.from((some.begin - pairs.begin) * joints)), right(summed),
               into({to, x.columns}, true), {dy.columns, x.columns, some.size() * joints});
    }
  }
}

// Turns the gradients of the factors into those of the taps, in place: group g moves from 4g to 3g.
void to_tap_gradients(float* gradients, Index groups, Index size) {
  for (Index group = 0; group < groups; ++group) {
    const float* from = gradients + group * kProducts * size;
    float* to = gradients + group * 3 * size;
    each_vector(size, [&](auto v, Index i) {
      using V = decltype(v);
      const V first = load<V>(from + i), plus = load<V>(from + size + i);
      const V minus = load<V>(from + 2 * size + i), last = load<V>(from + 3 * size + i);
      store(to + i, first + 0.5f * (plus + minus));
      store(to + size + i, 0.5f * (plus - minus));
      store(to + 2 * size + i, last + 0.5f * (plus + minus));
    });
  }
}

Frames input_frames(Scratch& scratch, const Slice& input, Index body, Span span, const float* x,
                    const Activation& before) {
  return {activated(scratch, x, before, input.region(body, span)), span, input.joints, input.columns};
}

}  // namespace

void long_conv(const Batch& batch, const Window& window, const float* x, const Activation& before,
               const Weight& weight, float* out, float* moments) {
  const Index limit = tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  Scratch shared;
  const Factors factors(shared, Panels::forward(shared, weight, batch.threads), weight.taps, false,
                        batch.threads);
  parallel(batch.threads, [&](Index part) {
    Scratch outer;
    Epilogue epilogue(outer, part, weight.c_out, {}, out, moments);
    for (Tiles pairs(batch, part, ceil_div(batch.frames, 2), limit); pairs.next();) {
      const Span span = frames_of(pairs->frames, batch.frames);
      const Region region = window.output.region(pairs->body, span);
      const Tile next = pairs.upcoming();
      Prefetch prefetch;
      prefetch.add(window.input.region(next.body, frames_of(next.frames, batch.frames)), x, before.residual);
      prefetch.add(region, out);
      Scratch scratch;
      const Frames input = input_frames(scratch, window.input, pairs->body, window.sources(span), x, before);
      convolve_pairs(input, factors, span, weight.c_out, region.of(out));
      epilogue.finish(region, pairs->weight);
    }
  });
}

void long_conv_backward(const Batch& batch, const Window& window, const Gradient& grad, const float* x,
                        const Activation& before, const Weight& weight, const InputGradient& dx,
                        float* dweight) {
  const Index limit = tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  const Index groups = weight.taps / 3, size = dweight ? weight.c_out * weight.c_in : 0;
  Scratch shared;
  Factors factors;
  if (dx.grad)
    factors = {shared, Panels::backward(shared, weight, batch.threads), weight.taps, true, batch.threads};
  const Partials<float> gradients(shared, batch.threads, groups * kProducts * size);
  const InputEpilogue epilogue(shared, batch.threads, weight.c_in, x, before, dx);
  parallel(batch.threads, [&](Index part) {
    float* mine = gradients.cleared(part);
    epilogue.begin(part);
    for (Tiles pairs(batch, part, ceil_div(batch.frames, 2), limit); pairs.next();) {
      const Span span = frames_of(pairs->frames, batch.frames), around = window.sources(span);
      const Region region = window.input.region(pairs->body, span);
      const Region read_by = window.output.region(pairs->body, around);
      Scratch scratch;
      const Out rows = take_matrix(scratch, read_by.rows, weight.c_out);
      apply_gradient(grad, pairs->weight, read_by, rows);
      const Frames dy{rows, around, batch.joints, weight.c_out};
      if (dweight) {
        const Frames input = input_frames(scratch, window.input, pairs->body, around, x, before);
        add_factor_gradients(dy, input, pairs->frames, groups, mine);
      }
      if (dx.grad) convolve_pairs(dy, factors, span, weight.c_in, region.of(dx.grad));
      epilogue.finish(part, region.of(dx.grad), true, region);
    }
    to_tap_gradients(mine, groups, size);
  });
  gradients.write(dweight, weight.taps * size);
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
