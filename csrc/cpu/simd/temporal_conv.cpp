#include "cpu/simd/temporal_conv.h"

#include "cpu/simd/blocks.h"

namespace astm::ASTM_ISA {
namespace {

// The frames of one tap's product. Without a stride they are one matrix, else a batch of one a frame.
struct Run {
  Index rows, batch;

  Run(const Window& window, Span frames)
      : rows(window.input.joints * (window.stride == 1 ? frames.size() : 1)),
        batch(window.stride == 1 ? 1 : frames.size()) {}
};

// The middle tap comes first: it reaches every output frame, so it can overwrite where the others add.
Index tap_in_turn(const Window& window, Index turn) { return (window.taps / 2 + turn) % window.taps; }

Window whole_window(const Batch& batch, const Weight& weight, Index stride) {
  const Slice input{batch.frames, batch.joints, weight.c_in};
  return {input, {ceil_div(batch.frames, stride), batch.joints, weight.c_out}, weight.taps, 1, stride};
}

// Below this width, adding frames up costs more than the multiplications that it saves.
bool is_long(const Weight& weight, Index stride) {
  return stride == 1 && weight.taps % 3 == 0 && min(weight.c_in, weight.c_out) >= 32;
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
  const Index joints = window.input.joints, c_in = window.input.columns, c_out = window.output.columns;
  const Span sources = window.sources(tile.frames);
  const Region region = window.input.region(tile.body, sources);
  Scratch scratch;
  const In input = activated(scratch, x, before, region);
  for (Index turn = 0; turn < window.taps; ++turn) {
    const Index tap = tap_in_turn(window, turn);
    const Span frames = window.readers(sources, tap).within(tile.frames);
    if (frames.size() <= 0) continue;
    const Run run(window, frames);
    const Index source = frames.begin * window.stride + window.shift(tap) - sources.begin;
    multiply(left(input.from(source * joints), window.stride * joints), weight.tap(first_tap + tap),
             into(window.output.region(tile.body, frames).of(out), turn > 0, joints),
             {run.rows, c_out, c_in, run.batch});
  }
}

void convolve_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* x,
                       const Activation& before, const Panels& weight, Index first_tap, float* dx,
                       float* dweight) {
  const Index joints = window.input.joints, c_in = window.input.columns, c_out = window.output.columns;
  const Span readers = window.readers(tile.frames);
  const Region region = window.input.region(tile), read_by = window.output.region(tile.body, readers);
  Scratch scratch;
  const Out input = take_matrix(scratch, region.rows, c_in), dy = take_matrix(scratch, read_by.rows, c_out);
  apply_gradient(grad, tile.weight, read_by, dy);
  if (dweight) apply_activation(x, before, true, region, input);
  if (dx && window.stride > 1) clear_rows(region.rows, c_in, region.of(dx));
  for (Index turn = 0; turn < window.taps; ++turn) {
    const Index tap = tap_in_turn(window, turn);
    const Span frames = window.readers(tile.frames, tap);
    if (frames.size() <= 0) continue;
    const Run run(window, frames);
    const In from = dy.from((frames.begin - readers.begin) * joints);
    const Index row = (frames.begin * window.stride + window.shift(tap) - tile.frames.begin) * joints;
    if (dweight) {
      multiply(transposed(from, joints), right(input.from(row), window.stride * joints),
               into({dweight + (first_tap + tap) * c_out * c_in, c_in}, true),
               {c_out, c_in, run.rows, run.batch});
    }
    if (dx) {
      multiply(left(from, joints), weight.tap(first_tap + tap),
               into(region.of(dx).from(row), turn > 0, window.stride * joints),
               {run.rows, c_in, c_out, run.batch});
    }
  }
}

void temporal_conv(Batch batch, const float* x, Activation before, Weight weight, Index stride, float* out,
                   float* moments) {
  const Window window = whole_window(batch, weight, stride);
  if (is_long(weight, stride)) return long_conv(batch, window, x, before, weight, out, moments);
  const Index limit = tile_frames(batch.joints, max(weight.c_in, weight.c_out));
  Scratch shared;
  const bool split = stride == 1 && weight.taps == 1 && splits_forward(batch, weight);
  const Panels panels = forward_blocks(shared, split, weight, batch.threads);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Epilogue epilogue(scratch, part, weight.c_out, {}, out, moments);
    for (Tiles tiles(batch, part, window.output.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(window.input.region(next.body, window.sources(next.frames)), x, before.residual);
      prefetch.add(window.output.region(next), out);
      if (split) {
        project(window, *tiles, x, before, panels, out);
      } else {
        convolve(window, *tiles, x, before, panels, 0, out);
      }
      epilogue.finish(window.output.region(*tiles), tiles->weight);
    }
  });
}

void temporal_conv_backward(Batch batch, Gradient grad, const float* x, Activation before, Weight weight,
                            Index stride, InputGradient dx, float* dweight) {
  const Window window = whole_window(batch, weight, stride);
  if (is_long(weight, stride)) return long_conv_backward(batch, window, grad, x, before, weight, dx, dweight);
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
        convolve_backward(window, *tiles, grad, x, before, panels, 0, dx.grad, my_dweight.sum);
      }
      epilogue.finish(part, region.of(dx.grad), true, region);
    }
  });
  dweights.write(dweight);
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
