#include "cpu/simd/temporal_conv.h"

#include "cpu/simd/blocks.h"

namespace astm::ASTM_ISA {
namespace {

// The taps that bring something to a frame. The stride spaces them evenly, and alike for all frames.
struct Taps {
  Index first = 0, count = 0, apart = 0;

  bool operator==(const Taps& other) const { return first == other.first && count == other.count; }
};

// Writes the frames `span`, each as the sum over the taps of `from`'s frame `source(frame, tap)` times the
// tap's weight. When a frame moves on by `to_step`, its sources move on by `from_step`.
template <class T, class Source, class Weights>
void sum_taps(const Window& window, const FramesOf<T>& from, Index from_step, const Source& source,
              const Weights& weight, Index first_tap, Span span, Index columns, Out to, Index to_step) {
  const Index joints = from.joints;
  const auto taps_of = [&](Index frame) {
    Taps taps;
    for (Index tap = 0; tap < window.taps; ++tap) {
      if (!from.at(source(frame, tap), 0)) continue;
      if (taps.count == 0) taps.first = tap;
      if (taps.count++ == 1) taps.apart = tap - taps.first;
    }
    return taps;
  };
  for (Index start = span.begin; start < min(span.begin + to_step, span.end); ++start) {
    // Frames with the same taps share a product. Without a stride they are one matrix, else a batch.
    for (Index frame = start, count; frame < span.end; frame += count * to_step) {
      const Taps taps = taps_of(frame);
      count = 1;
      while (frame + count * to_step < span.end && taps_of(frame + count * to_step) == taps) ++count;
      const Index first = taps.count ? source(frame, taps.first) : from.span.begin;
      auto a = left(from.rows.from((first - from.span.begin) * joints), from_step * joints);
      a.term = (source(frame, taps.first + taps.apart) - first) * joints * a.row;
      const Index batch = window.stride == 1 ? 1 : count;
      multiply(a, weight.tap(first_tap + taps.first, taps.apart),
               into(to.from((frame - span.begin) * joints), false, to_step * joints),
               {count / batch * joints, columns, from.columns, batch, taps.count});
    }
  }
}

template <class T, class Weights>
void convolve_frames(const Window& window, const Tile& tile, const FramesOf<T>& x, const Weights& weight,
                     Index first_tap, float* out) {
  const auto source = [&](Index frame, Index tap) { return frame * window.stride + window.shift(tap); };
  sum_taps(window, x, window.stride, source, weight, first_tap, tile.frames, window.output.columns,
           window.output.region(tile).of(out), 1);
}

Window whole_window(const Batch& batch, const Weight& weight, Index stride, Index dilation) {
  const Slice input{batch.frames, batch.joints, weight.c_in};
  const Slice output{ceil_div(batch.frames, stride), batch.joints, weight.c_out};
  return {input, output, weight.taps, dilation, stride};
}

bool is_long(const Window& window) {
  const bool dense = window.stride == 1 && window.dilation == 1;
  return dense && window.taps % 3 == 0 &&
         min(window.input.columns, window.output.columns) >= kWinogradChannels;
}

// `convolve` for a split weight.
void project(const Window& window, const Tile& tile, const float* x, const Activation& before,
             const Panels& weight, float* out) {
  const Region from = window.input.region(tile), to = window.output.region(tile);
  Scratch scratch;
  const Blocks input(scratch, true, Role::kInput, from.rows, from.columns);
  const Blocks output(scratch, true, Role::kOutput, to.rows, to.columns);
  input.spread(activated(scratch, x, before, from));
  multiply(input, weight, 0, output, false);
  output.gather(to.of(out));
}

// `convolve_backward` for a split weight.
void project_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* x,
                      const Activation& before, const Panels& weight, float* dx,
                      const WeightGradient& dweight) {
  const Region from = window.input.region(tile), to = window.output.region(tile);
  Scratch scratch;
  const Blocks input(scratch, true, Role::kInput, from.rows, from.columns);
  const Blocks output(scratch, true, Role::kOutput, to.rows, to.columns);
  const Out dy = take_matrix(scratch, to.rows, to.columns);
  apply_gradient(grad, tile.weight, to, dy);
  output.spread(dy);
  if (dweight.sum) {
    input.spread(activated(scratch, x, before, from));
    dweight.add(output, input, 0);
  }
  if (dx) {
    multiply(output, weight, 0, input, false);
    input.gather(from.of(dx));
  }
}

}  // namespace

void convolve(const Window& window, const Tile& tile, const float* x, const Activation& before,
              const Panels& weight, Index first_tap, float* out) {
  const Span sources = window.sources(tile.frames);
  Scratch scratch;
  const RoundedIn input = activated_rounded(scratch, x, before, window.input.region(tile.body, sources));
  const FramesOf<Rounded> frames{input, sources, window.input.joints, window.input.columns};
  convolve_frames(window, tile, frames, weight, first_tap, out);
}

QuantisedInput::QuantisedInput(Scratch& scratch, const Window& window, Index most_frames, float steps)
    : steps_(steps) {
  const Index frames = window.taps > 1 ? window.input.frames : window.sources({0, most_frames}).size();
  rows_ = take_quantised(scratch, frames * window.input.joints, window.input.columns);
}

FramesOf<Quad> QuantisedInput::read_by(const Window& window, const Tile& tile, const float* x,
                                       const Activation& before) {
  const bool whole = window.taps > 1;
  const Span frames = whole ? Span{0, window.input.frames} : window.sources(tile.frames);
  if (!whole || body_ != tile.body) {
    const Region region = window.input.region(tile.body, frames);
    const Index terms = whole ? frames.size() : 1, rows = region.rows / terms;
    Scratch scratch;
    quantise(activated(scratch, x, before, region), rows, region.columns, terms, steps_, rows_, rows);
    body_ = tile.body;
  }
  return {rows_, frames, window.input.joints, window.input.columns};
}

void convolve(const Window& window, const Tile& tile, const FramesOf<Quad>& x, const Int8Panels& weight,
              Index first_tap, float* out) {
  convolve_frames(window, tile, x, weight, first_tap, out);
}

void convolve_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* x,
                       const Activation& before, const Panels& weight, Index first_tap, float* dx,
                       const TapGradients& dweight) {
  const Index joints = window.input.joints, c_in = window.input.columns, c_out = window.output.columns;
  const Span readers = window.readers(tile.frames);
  const Region region = window.input.region(tile), read_by = window.output.region(tile.body, readers);
  Scratch scratch;
  const Operand dy = gradient_operand(scratch, grad, tile.weight, read_by, joints);
  if (dx) {
    const auto reader = [&](Index frame, Index tap) {
      const Index centre = frame - window.shift(tap);
      return centre % window.stride == 0 ? centre / window.stride : -1;  // none, if the stride skips it
    };
    sum_taps(window, FramesOf<Rounded>{dy.rows, readers, joints, c_out}, 1, reader, weight, first_tap,
             tile.frames, c_in, region.of(dx), window.stride);
  }
  if (!dweight.data) return;
  const PairedIn input = activated_paired(scratch, x, before, region, joints);
  const Index rows = elements(joints);  // of a frame
  for (Index tap = 0; tap < window.taps; ++tap) {
    const Span frames = window.readers(tile.frames, tap);
    if (frames.size() <= 0) continue;
    const Index row = (frames.begin * window.stride + window.shift(tap) - tile.frames.begin) * rows;
    const Index terms = window.stride == 1 ? 1 : frames.size();
    multiply(transposed(dy.pairs.from((frames.begin - readers.begin) * rows), rows).summed(),
             right(input.from(row), window.stride * rows).summed(), into(dweight.tap(first_tap + tap), true),
             {c_out, c_in, frames.size() / terms * padded_depth(joints), 1, terms});
  }
}

void temporal_conv(Batch batch, const float* x, Activation before, Weight weight, Index stride,
                   Index dilation, Activation after, float* out, float* moments) {
  const Window window = whole_window(batch, weight, stride, dilation);
  if (suits_phases(batch, window, weight))
    return phase_conv(batch, window, x, before, weight, after, out, moments);
  // Rounded, the sums of frames add as much error as one more rounding of the result. A model in
  // inference, which comes with packed weights, can afford that, since its norms and shortcuts round nothing.
  const bool int8 = is_int8(weight), rounds = int8 || Floating::kRounds;
  const bool affordable = !rounds || ((int8 || packed_of(weight)) && keeps_sums(weight));
  if (is_long(window) && affordable) return long_conv(batch, window, x, before, weight, after, out, moments);
  const Index limit = tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  Scratch shared;
  const bool split = stride == 1 && weight.taps == 1 && splits_forward(batch, weight);
  const Panels panels = forward_blocks(shared, split, weight, batch.threads);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    QuantisedInput input = int8 ? QuantisedInput(scratch, window, limit) : QuantisedInput();
    Epilogue epilogue(scratch, part, weight.c_out, after, out, moments);
    for (Tiles tiles(batch, part, window.output.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(window.output.region(*tiles), after.residual);
      prefetch.add(window.input.region(next.body, window.sources(next.frames)), x, before.residual);
      prefetch.add(window.output.region(next), out);
      if (int8) {
        convolve(window, *tiles, input.read_by(window, *tiles, x, before), Int8Panels(weight), 0, out);
      } else if (split) {
        project(window, *tiles, x, before, panels, out);
      } else {
        convolve(window, *tiles, x, before, panels, 0, out);
      }
      epilogue.finish(window.output.region(*tiles), tiles->weight);
    }
  });
}

void temporal_conv_backward(Batch batch, Gradient grad, const float* x, Activation before, Weight weight,
                            Index stride, Index dilation, InputGradient dx, float* dweight) {
  const Window window = whole_window(batch, weight, stride, dilation);
  const bool affordable =
      !Floating::kRounds || grad.sums;  // a norm's gradient is not rounded on its way here
  if (is_long(window) && affordable)
    return long_conv_backward(batch, window, grad, x, before, weight, dx, dweight);
  const Index limit = stride * tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  Scratch shared;
  const bool split = stride == 1 && weight.taps == 1 && splits_backward(batch, weight);
  const Panels panels = dx.grad ? backward_blocks(shared, split, weight, batch.threads) : Panels{};
  const Partials<float> dweights(shared, batch.threads,
                                 dweight ? weight.taps * weight.c_out * weight.c_in : 0);
  const InputEpilogue epilogue(shared, batch.threads, weight.c_in, x, before, dx);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    const WeightGradient my_dweight(scratch, split, weight, dweights.of(part));
    epilogue.begin(part);
    for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) {
      const Region region = window.input.region(*tiles);
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(window.output.region(next.body, window.readers(next.frames)), grad.grad, grad.raw);
      prefetch.add(window.input.region(next), x, before.residual, dx.grad);
      if (split) {
        project_backward(window, *tiles, grad, x, before, panels, dx.grad, my_dweight);
      } else {
        convolve_backward(window, *tiles, grad, x, before, panels, 0, dx.grad,
                          {my_dweight.sum, weight.c_out, weight.c_in});
      }
      epilogue.finish(part, region.of(dx.grad), true, region);
    }
  });
  dweights.write(dweight);
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
