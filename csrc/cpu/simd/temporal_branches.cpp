// Branches side by side, each on channels of its own: some convolutions, a max-pool and a copy.
#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

// The channels of the branches before this one.
Index first_channel(const Branches& branches, Index branch) {
  Index channel = 0;
  for (Index earlier = 0; earlier < branch; ++earlier) channel += branches.widths[earlier];
  return channel;
}

// Which frames and channels each branch reads and writes.
struct Windows {
  const Branches& branches;
  Index taps, stride, channels;
  Slice input, output;

  Windows(const Batch& batch, const Branches& branches, const Weight& weight, Index stride)
      : branches(branches),
        taps(weight.taps / branches.convolutions),
        stride(stride),
        channels(first_channel(branches, branches.convolutions + 2)),
        input{batch.frames, batch.joints, channels},
        output{ceil_div(batch.frames, stride), batch.joints, channels} {}

  Window window(Index branch, Index size, Index dilation) const {
    const Index first = first_channel(branches, branch), width = branches.widths[branch];
    return {input.channels(first, width), output.channels(first, width), size, dilation, stride};
  }
  Window convolution(Index branch) const { return window(branch, taps, branches.dilations[branch]); }
  Window pool() const { return window(branches.convolutions, branches.pool_taps, 1); }
  Window copy() const { return window(branches.convolutions + 1, 1, 1); }
};

// The pool's input for some output frames, activated. Its window is a constant, so that it stays in
// registers.
template <Index Taps>
class PoolInput {
 public:
  PoolInput(Scratch& scratch, const Window& window, Index body, Span outputs, const float* z,
            const Activation& norm)
      : window_(window), frames_(window.sources(outputs)) {
    const Region region = window.input.region(body, frames_);
    values_ = take_matrix(scratch, region.rows, region.columns);
    apply_activation(z, norm, true, region, values_);
  }

  // Calls `f(lanes, largest, values, frames, joint, column)` for each vector of an output frame. Beyond the
  // clip the nearest frame repeats, which changes neither the maximum nor the frame that first holds it.
  template <class F>
  void each_maximum(Index output, const F& f) const {
    const Index joints = window_.input.joints;
    Index frames[Taps];
    for (Index tap = 0; tap < Taps; ++tap) {
      frames[tap] = min(max(output * window_.stride + window_.shift(tap), 0), window_.input.frames - 1);
    }
    each_lanes(window_.input.columns, [&](auto lanes, Index column) {
      using V = decltype(lanes.zero());
      for (Index joint = 0; joint < joints; ++joint) {
        V values[Taps], largest{};
        for (Index tap = 0; tap < Taps; ++tap) {
          values[tap] = lanes.load(values_.at((frames[tap] - frames_.begin) * joints + joint, column));
          largest = tap ? maximum(largest, values[tap]) : values[0];
        }
        f(lanes, largest, values, frames, joint, column);
      }
    });
  }

 private:
  const Window& window_;
  Span frames_;
  Out values_;
};

template <Index Taps = kMaxPoolTaps>
void pool(const Window& window, const Tile& tile, const float* z, const Activation& norm, float* out) {
  if constexpr (Taps > 1) {
    if (window.taps < Taps) return pool<Taps - 2>(window, tile, z, norm, out);
  }
  Scratch scratch;
  const PoolInput<Taps> input(scratch, window, tile.body, tile.frames, z, norm);
  for (Index frame = tile.frames.begin; frame < tile.frames.end; ++frame) {
    const Out to = window.output.region(tile.body, {frame, frame + 1}).of(out);
    input.each_maximum(frame, [&](auto lanes, auto largest, auto*, const Index*, Index joint, Index column) {
      lanes.store(to.at(joint, column), largest);
    });
  }
}

template <Index Taps = kMaxPoolTaps>
void pool_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* z,
                   const Activation& norm, float* dz) {
  if constexpr (Taps > 1) {
    if (window.taps < Taps) return pool_backward<Taps - 2>(window, tile, grad, z, norm, dz);
  }
  const Index joints = window.input.joints, columns = window.input.columns;
  const Out to = window.input.region(tile).of(dz);
  clear_rows(tile.frames.size() * joints, columns, to);
  const Span readers = window.readers(tile.frames);
  if (readers.size() <= 0) return;
  Scratch scratch;
  const PoolInput<Taps> input(scratch, window, tile.body, readers, z, norm);
  const Out dy = take_matrix(scratch, joints, columns);
  for (Index frame = readers.begin; frame < readers.end; ++frame) {
    apply_gradient(grad, tile.weight, window.output.region(tile.body, {frame, frame + 1}), dy);
    input.each_maximum(
        frame, [&](auto lanes, auto largest, auto* values, const Index* frames, Index joint, Index column) {
          using V = decltype(lanes.zero());
          V unclaimed = lanes.load(dy.at(joint, column));
          for (Index tap = 0; tap < Taps; ++tap) {
            const auto smaller = values[tap] < largest;
            if (tile.frames.begin <= frames[tap] && frames[tap] < tile.frames.end) {
              lanes.add_to(to.at((frames[tap] - tile.frames.begin) * joints + joint, column),
                           smaller ? V{} : unclaimed);
            }
            unclaimed = smaller ? unclaimed : V{};
          }
        });
  }
}

void copy(const Window& window, const Tile& tile, const float* z, float* out) {
  for (Index frame = tile.frames.begin; frame < tile.frames.end; ++frame) {
    const Span one{frame, frame + 1};
    const Region to = window.output.region(tile.body, one);
    copy_rows(window.input.region(tile.body, window.sources(one)).of(z), to.rows, to.columns, to.of(out));
  }
}

void copy_backward(const Window& window, const Tile& tile, const Gradient& grad, float* dz) {
  for (Index frame = tile.frames.begin; frame < tile.frames.end; ++frame) {
    const Span one{frame, frame + 1}, reader = window.readers(one);
    const Region to = window.input.region(tile.body, one);
    if (reader.size() > 0) {
      apply_gradient(grad, tile.weight, window.output.region(tile.body, reader), to.of(dz));
    } else {
      clear_rows(to.rows, to.columns, to.of(dz));
    }
  }
}

}  // namespace

void temporal_branches(Batch batch, const float* z, const float* affine, Weight weight, Branches branches,
                       Index stride, Activation after, float* out, float* moments) {
  const Windows windows(batch, branches, weight, stride);
  const Activation norm{affine, nullptr, nullptr};
  const Index channels = windows.channels, limit = tile_frames(batch.joints, channels);
  Scratch shared;
  const Panels panels = Panels::forward(shared, weight, batch.threads);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Epilogue epilogue(scratch, part, channels, after, out, moments);
    QuantisedInput inputs[kMaxConvolutions];
    for (Index branch = 0; is_int8(weight) && branch < branches.convolutions; ++branch) {
      inputs[branch] = QuantisedInput(scratch, windows.convolution(branch), limit);
    }
    for (Tiles tiles(batch, part, windows.output.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(windows.input.region(next.body, windows.pool().sources(next.frames)), z);
      prefetch.add(windows.output.region(next), out, after.residual);
      for (Index branch = 0; branch < branches.convolutions; ++branch) {
        const Window window = windows.convolution(branch);
        if (is_int8(weight)) {
          const FramesOf<Quad> input = inputs[branch].read_by(window, *tiles, z, norm);
          convolve(window, *tiles, input, Int8Panels(weight), branch * windows.taps, out);
        } else {
          convolve(window, *tiles, z, norm, panels, branch * windows.taps, out);
        }
      }
      pool(windows.pool(), *tiles, z, norm, out);
      copy(windows.copy(), *tiles, z, out);
      epilogue.finish(windows.output.region(*tiles), tiles->weight);
    }
  });
}

void temporal_branches_backward(Batch batch, Gradient grad, const float* z, const float* affine,
                                Weight weight, Branches branches, Index stride, InputGradient dz,
                                float* dweight) {
  const Windows windows(batch, branches, weight, stride);
  const Index limit = stride * tile_frames(batch.joints, windows.channels);
  const Activation norm{affine, nullptr, nullptr};
  Scratch shared;
  const Panels panels = Panels::backward(shared, weight, batch.threads);
  const Partials<float> dweights(shared, batch.threads,
                                 dweight ? weight.taps * weight.c_out * weight.c_in : 0);
  const InputEpilogue epilogue(shared, batch.threads, windows.channels, z, norm, dz);
  parallel(batch.threads, [&](Index part) {
    const TapGradients my_dweight{dweights.cleared(part), weight.c_out, weight.c_in};
    epilogue.begin(part);
    for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(windows.output.region(next.body, windows.pool().readers(next.frames)), grad.grad,
                   grad.raw);
      prefetch.add(windows.input.region(next), z, dz.grad);
      for (Index branch = 0; branch < branches.convolutions; ++branch) {
        convolve_backward(windows.convolution(branch), *tiles, grad, z, norm, panels, branch * windows.taps,
                          dz.grad, my_dweight);
      }
      pool_backward(windows.pool(), *tiles, grad, z, norm, dz.grad);
      copy_backward(windows.copy(), *tiles, grad, dz.grad);
      const Region copied = windows.copy().input.region(*tiles);
      const Region normed = windows.input.channels(0, copied.column).region(*tiles);
      epilogue.finish(part, normed.of(dz.grad), true, normed);
      epilogue.finish(part, copied.of(dz.grad), false, copied);
    }
  });
  dweights.write(dweight);
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
