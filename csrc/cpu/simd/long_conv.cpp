// Unstrided convolutions of 3, 9, 15, ... taps, in two thirds of the multiplications: Winograd's F(2, 3).
//
// For three taps g0, g1, g2 and the frames d0 to d3 that a pair of output frames reads, the products are
//   m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2
//   m3 = (d1 - d3) g2    m2 = (d2 - d1) (g0 - g1 + g2) / 2
// and the pair is m0 + m1 + m2 and m1 - m2 - m3. A longer kernel sums each product over its groups of three.
#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

constexpr Index kProducts = 4;

// For a frame f, `first_sign` times that frame plus `second_sign` times frame `f + distance`.
struct Sum {
  Index distance;
  float first_sign, second_sign;
};

// The sum that each product reads, at frame 0 or 1 of its four, and how the pair takes the product up.
constexpr Sum kReads[kProducts] = {{2, 1, -1}, {1, 1, 1}, {1, -1, 1}, {2, 1, -1}};
constexpr Sum kWrites[kProducts] = {{1, 1, 0}, {1, 1, 1}, {1, 1, -1}, {1, 0, -1}};

// The frame whose sum a product reads for a pair, in the first of its groups. The others are 3 frames apart.
Index first_read(Index product, Index pair, Index groups) {
  return 2 * pair - 3 * groups / 2 + (product > 0);
}

// The frames whose sum the pairs read through this product, unless it is 0. The last product shares the
// first's.
template <class T>
Span frames_read(const FramesOf<T>& x, Index product, Span pairs, Index groups) {
  const Span all{first_read(product, pairs.begin, groups),
                 first_read(3, pairs.end - 1, groups) + 3 * groups - 2};
  return all.within({x.span.begin - kReads[product].distance, x.span.end});
}

// Writes the sum of each `step`-th frame of the span to the same frame of `to`.
template <class T>
void add_up(const Frames& from, Sum sum, Span span, Index step, Strided<T> to) {
  const Index joints = from.joints, columns = from.columns, stride = from.rows.stride;
  for (Index frame = span.begin; frame < span.end; frame += step) {
    const float* a = sum.first_sign != 0 ? from.at(frame, 0) : nullptr;
    const float* b = sum.second_sign != 0 ? from.at(frame + sum.distance, 0) : nullptr;
    for (Index joint = 0; joint < joints; ++joint) {
      T* row = to.at((frame - span.begin) * joints + joint);
      each_vector(columns, [=](auto v, Index i) {
        if (a) v = sum.first_sign * load<decltype(v)>(a + joint * stride + i);
        if (b) v += sum.second_sign * load<decltype(v)>(b + joint * stride + i);
        store(row + i, v);
      });
    }
  }
}

void add_up(const FramesOf<Quad>& from, Sum sum, Span span, Index step, QuantisedOut to) {
  for (Index frame = span.begin; frame < span.end; frame += step) {
    for (Index joint = 0; joint < from.joints; ++joint) {
      const Quad *a = from.at(frame, joint), *b = from.at(frame + sum.distance, joint);
      Quad* row = to.at((frame - span.begin) * from.joints + joint);
      // In a clip of one frame both may be padding. Any frame less itself is 0 too.
      if (!a && !b) a = b = from.at(from.span.begin, joint);
      add_rows(a, sum.first_sign, b, sum.second_sign, from.columns, row);
    }
  }
}

// Room for the sums of such frames, as a left operand.
RoundedOut take_sums(Scratch& scratch, const Frames& x, Index frames) {
  return take_rounded(scratch, frames * x.joints, x.columns);
}

QuantisedOut take_sums(Scratch& scratch, const FramesOf<Quad>& x, Index frames) {
  return take_quantised(scratch, frames * x.joints, x.columns);
}

template <class T>
FramesOf<T> frames_in(Strided<T> rows, Span span, Index joints, Index columns) {
  return {rows, span, joints, columns};
}

// A single group reads the middle products' sums only at every other frame.
Index step_of(Index product, Index groups) { return groups == 1 && product > 0 ? 2 : 1; }

// The right operands of the products, among taps that were packed with their sums.
template <class Weights>
struct Factors {
  Weights panels;
  Index groups;
  bool reversed;  // takes the taps from last to first

  // Further terms are the following groups.
  auto of(Index group, Index product) const {
    const Index stored = reversed ? groups - 1 - group : group, direction = reversed ? -1 : 1;
    if (product % 3 != 0) return panels.tap(3 * groups + 2 * stored + product - 1, 2 * direction);
    return panels.tap(3 * stored + ((product == 0) == reversed ? 2 : 0), 3 * direction);
  }
};

Span frames_of(Span pairs, Index frames) { return {2 * pairs.begin, min(2 * pairs.end, frames)}; }

// Those of `count` frames, `step` apart from `first` on, that are in the span.
Span reaching(Span span, Index first, Index step, Index count) {
  const auto index_of = [&](Index frame) { return min(ceil_div(max(frame - first, 0), step), count); };
  return {index_of(span.begin), index_of(span.end)};
}

// Writes a product of each pair, summed over its groups. Pairs that the same groups reach make one batch.
template <class T, class Weights>
void sum_groups(const FramesOf<T>& sums, const Factors<Weights>& factors, Index product, Span pairs,
                Index columns, Out to, Index pair_rows) {
  const auto groups_of = [&](Index pair) {
    return reaching(sums.span, first_read(product, pair, factors.groups), 3, factors.groups);
  };
  for (Index pair = pairs.begin, count; pair < pairs.end; pair += count) {
    const Span groups = groups_of(pair);
    count = 1;
    while (pair + count < pairs.end && groups_of(pair + count) == groups) ++count;
    // Float32 adds a group at a time: one long sum would have more error, which others do not notice.
    const Index together = is_float<T> ? min(groups.size(), 1) : groups.size();
    Result result = into(to.from((pair - pairs.begin) * pair_rows), false, pair_rows);
    for (Index group = groups.begin; group < groups.end || !result.accumulate; group += together) {
      const Index first = first_read(product, pair, factors.groups) + 3 * group - sums.span.begin;
      auto a = left(sums.rows.from(first * sums.joints), 2 * sums.joints);
      a.term = 3 * sums.joints * a.row;
      multiply(a, factors.of(group, product), result, {sums.joints, columns, sums.columns, count, together});
      result.accumulate = true;
    }
  }
}

// Writes the frames `span`, which begins with a pair, of the convolution of `x`.
template <class T, class Weights>
void convolve_pairs(const FramesOf<T>& x, const Factors<Weights>& factors, Span span, Index columns,
                    Out out) {
  const Span pairs{span.begin / 2, ceil_div(span.end, 2)}, whole_pairs{pairs.begin, span.end / 2};
  const Index joints = x.joints, groups = factors.groups;
  Scratch scratch;
  const auto room = take_sums(scratch, x, frames_read(x, 0, pairs, groups).size());
  const Out plus = take_matrix(scratch, pairs.size() * joints, columns);
  const Out minus = take_matrix(scratch, pairs.size() * joints, columns);
  const auto sums_for = [&](Index product) {
    const Span frames = frames_read(x, product, pairs, groups);
    add_up(x, kReads[product], frames, step_of(product, groups), room);
    return frames_in(room, frames, joints, x.columns);
  };
  const auto outer = sums_for(0);
  sum_groups(outer, factors, 0, pairs, columns, out, 2 * joints);
  sum_groups(outer, factors, 3, whole_pairs, columns, out.from(joints), 2 * joints);
  sum_groups(sums_for(1), factors, 1, pairs, columns, plus, joints);
  sum_groups(sums_for(2), factors, 2, pairs, columns, minus, joints);
  for (Index pair = 0; pair < pairs.size(); ++pair) {
    for (Index joint = 0; joint < joints; ++joint) {
      const float *m1 = plus.at(pair * joints + joint), *m2 = minus.at(pair * joints + joint);
      float* first = out.at(2 * pair * joints + joint);
      float* second = pair < whole_pairs.size() ? first + joints * out.stride : nullptr;
      each_vector(columns, [=](auto v, Index i) {
        using V = decltype(v);
        const V p = load<V>(m1 + i), m = load<V>(m2 + i);
        add_to(first + i, p + m);
        if (second) store(second + i, p - m - load<V>(second + i));
      });
    }
  }
}

// Each `step`-th frame's sum, for a product whose depth runs over the joints.
PairedIn paired_sums(Scratch& scratch, const Frames& from, Sum sum, Span span, Index step) {
  const Index joints = from.joints, rows = elements(joints);
  const auto to = take_matrix<Element>(scratch, span.size() * rows, from.columns);
#ifdef ASTM_BFLOAT16
  const Out one = take_matrix(scratch, joints, from.columns);
  for (Index frame = span.begin; frame < span.end; frame += step) {
    add_up(from, sum, {frame, frame + 1}, 1, one);
    pair_rows(one, 1, joints, from.columns, to.from((frame - span.begin) * rows));
  }
#else
  add_up(from, sum, span, step, to);
#endif
  return to;
}

// Adds the pairs' share to the gradients of the factors, each (C_out, C_in).
void add_factor_gradients(const Frames& dy, const Frames& x, Span pairs, Index groups, float* gradients) {
  const Index rows = elements(x.joints);  // of a frame
  for (Index read = 0; read < 3; ++read) {
    Scratch scratch;
    const Span frames = frames_read(x, read, pairs, groups);
    const PairedIn sums = paired_sums(scratch, x, kReads[read], frames, step_of(read, groups));
    for (Index product = read; product < kProducts; product += 3) {
      Scratch of_product;
      const PairedIn dresult =
          paired_sums(of_product, dy, kWrites[product], {2 * pairs.begin, 2 * pairs.end}, 2);
      for (Index group = 0; group < groups; ++group) {
        const Index first = first_read(product, pairs.begin, groups) + 3 * group;
        const Span some = reaching(frames, first, 2, pairs.size());
        if (some.size() == 0) continue;
        float* to = gradients + (group * kProducts + product) * dy.columns * x.columns;
        multiply(transposed(dresult.from(2 * some.begin * rows), 2 * rows).summed(),
                 right(sums.from((first + 2 * some.begin - frames.begin) * rows), 2 * rows).summed(),
                 into({to, x.columns}, true), {dy.columns, x.columns, x.joints, 1, some.size()});
      }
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
               const Weight& weight, const Activation& after, float* out, float* moments) {
  const Index limit = tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  Scratch shared;
  const Index groups = weight.taps / 3;
  const Factors<Panels> factors{Panels::forward(shared, weight, batch.threads, true), groups, false};
  parallel(batch.threads, [&](Index part) {
    Scratch outer;
    Epilogue epilogue(outer, part, weight.c_out, after, out, moments);
    QuantisedInput bytes = is_int8(weight) ? QuantisedInput(outer, window, 0, kHalfSteps) : QuantisedInput();
    for (Tiles pairs(batch, part, ceil_div(batch.frames, 2), limit); pairs.next();) {
      const Span span = frames_of(pairs->frames, batch.frames);
      const Region region = window.output.region(pairs->body, span);
      const Tile next = pairs.upcoming();
      Prefetch prefetch;
      prefetch.add(window.input.region(next.body, frames_of(next.frames, batch.frames)), x, before.residual);
      prefetch.add(region, after.residual);
      prefetch.add(window.output.region(next.body, frames_of(next.frames, batch.frames)), out);
      if (is_int8(weight)) {
        convolve_pairs(bytes.read_by(window, *pairs, x, before),
                       Factors<Int8Panels>{Int8Panels(weight), groups, false}, span, weight.c_out,
                       region.of(out));
      } else {
        Scratch scratch;
        const Frames input =
            input_frames(scratch, window.input, pairs->body, window.sources(span), x, before);
        convolve_pairs(input, factors, span, weight.c_out, region.of(out));
      }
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
  const Factors<Panels> factors{dx.grad ? Panels::backward(shared, weight, batch.threads, true) : Panels{},
                                groups, true};
  const Partials<float> gradients(shared, batch.threads, groups * kProducts * size);
  const InputEpilogue epilogue(shared, batch.threads, weight.c_in, x, before, dx);
  parallel(batch.threads, [&](Index part) {
    float* mine = gradients.cleared(part);
    epilogue.begin(part);
    for (Tiles pairs(batch, part, ceil_div(batch.frames, 2), limit); pairs.next();) {
      const Span span = frames_of(pairs->frames, batch.frames), around = window.sources(span);
      const Region region = window.input.region(pairs->body, span);
      const Region read_by = window.output.region(pairs->body, around);
      const Tile next = pairs.upcoming();
      const Span ahead = frames_of(next.frames, batch.frames);
      Prefetch prefetch;
      prefetch.add(window.output.region(next.body, ahead), grad.grad, grad.raw);
      prefetch.add(window.input.region(next.body, ahead), x, before.residual, dx.grad);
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
