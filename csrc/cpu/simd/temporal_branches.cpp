// Four branches side by side, each on a quarter of the channels: two convolutions, a max-pool and a copy.
#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

struct Branches {
  Slice input, output;
  Index quarter, stride;

  Branches(const Batch& batch, Index quarter, Index stride)
      : input{batch.frames, batch.joints, 4 * quarter},
        output{ceil_div(batch.frames, stride), batch.joints, 4 * quarter},
        quarter(quarter),
        stride(stride) {}

  Window window(Index branch, Index taps, Index dilation) const {
    const Index column = branch * quarter;
    return {input.channels(column, quarter), output.channels(column, quarter), taps, dilation, stride};
  }
  Window convolution(Index branch) const { return window(branch, kBranchTaps, kBranchDilations[branch]); }
  Window pool() const { return window(2, kBranchTaps, 1); }
  Window copy() const { return window(3, 1, 1); }
};

// The pool's input for some output frames, activated.
class PoolInput {
 public:
  PoolInput(Scratch& scratch, const Window& window, Index body, Span outputs, const float* z,
            const Activation& norm)
      : window_(window), frames_(window.sources(outputs)) {
    const Region region = window.input.region(body, frames_);
    values_ = take_matrix(scratch, region.rows, region.columns);
    apply_activation(z, norm, true, region, values_);
  }

  // Calls `f(largest, values, frames, joint, column)` for each vector of an output frame. Beyond the clip
  // the nearest frame repeats, which changes neither the maximum nor the frame that first holds it.
  template <class F>
  void each_maximum(Index output, const F& f) const {
    const Index joints = window_.input.joints;
    Index frames[kBranchTaps];
    for (Index tap = 0; tap < kBranchTaps; ++tap) {
      frames[tap] = min(max(output * window_.stride + window_.shift(tap), 0), window_.input.frames - 1);
    }
    each_vector(window_.input.columns, [&](auto largest, Index column) {
      using V = decltype(largest);
      for (Index joint = 0; joint < joints; ++joint) {
        V values[kBranchTaps];
        for (Index tap = 0; tap < kBranchTaps; ++tap) {
          values[tap] = load<V>(values_.at((frames[tap] - frames_.begin) * joints + joint, column));
          largest = tap ? maximum(largest, values[tap]) : values[0];
        }
        f(largest, values, frames, joint, column);
      }
    });
  }

 private:
  const Window& window_;
  Span frames_;
  Out values_;
};

void pool(const Window& window, const Tile& tile, const float* z, const Activation& norm, float* out) {
  Scratch scratch;
  const PoolInput input(scratch, window, tile.body, tile.frames, z, norm);
  for (Index frame = tile.frames.begin; frame < tile.frames.end; ++frame) {
    const Out to = window.output.region(tile.body, {frame, frame + 1}).of(out);
    input.each_maximum(frame, [&](auto largest, auto*, const Index*, Index joint, Index column) {
      store(to.at(joint, column), largest);
    });
  }
}

void pool_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* z,
                   const Activation& norm, float* dz) {
  const Index joints = window.input.joints, columns = window.input.columns;
  const Out to = window.input.region(tile).of(dz);
  clear_rows(tile.frames.size() * joints, columns, to);
  const Span readers = window.readers(tile.frames);
  if (readers.size() <= 0) return;
  Scratch scratch;
  const PoolInput input(scratch, window, tile.body, readers, z, norm);
  const Out dy = take_matrix(scratch, joints, columns);
  for (Index frame = readers.begin; frame < readers.end; ++frame) {
    apply_gradient(grad, tile.weight, window.output.region(tile.body, {frame, frame + 1}), dy);
    input.each_maximum(frame,
                       [&](auto largest, auto* values, const Index* frames, Index joint, Index column) {
                         using V = decltype(largest);
                         V unclaimed = load<V>(dy.at(joint, column));
                         for (Index tap = 0; tap < kBranchTaps; ++tap) {
                           const auto smaller = values[tap] < largest;
                           if (tile.frames.begin <= frames[tap] && frames[tap] < tile.frames.end) {
                             add_to(to.at((frames[tap] - tile.frames.begin) * joints + joint, column),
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

void temporal_branches(Batch batch, const float* z, const float* affine, Weight weight, Index stride,
                       Activation after, float* out, float* moments) {
  const Branches branches(batch, weight.c_in, stride);
  const Activation norm{affine, nullptr, nullptr};
  const Index channels = branches.input.width, limit = tile_frames(batch.joints, channels);
  Scratch shared;
  const Panels panels = Panels::forward(shared, weight, batch.threads);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Epilogue epilogue(scratch, part, channels, after, out, moments);
    for (Tiles tiles(batch, part, branches.output.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(branches.input.region(next.body, branches.pool().sources(next.frames)), z);
      prefetch.add(branches.output.region(next), out, after.residual);
      for (Index branch = 0; branch < 2; ++branch) {
        convolve(branches.convolution(branch), *tiles, z, norm, panels, branch * kBranchTaps, out);
      }
      pool(branches.pool(), *tiles, z, norm, out);
      copy(branches.copy(), *tiles, z, out);
      epilogue.finish(branches.output.region(*tiles), tiles->weight);
    }
  });
}

void temporal_branches_backward(Batch batch, Gradient grad, const float* z, const float* affine,
                                Weight weight, Index stride, InputGradient dz, float* dweight) {
  const Index quarter = weight.c_in, limit = stride * tile_frames(batch.joints, 4 * quarter);
  const Branches branches(batch, quarter, stride);
  const Activation norm{affine, nullptr, nullptr};
  Scratch shared;
  const Panels panels = Panels::backward(shared, weight, batch.threads);
  const Partials<float> dweights(shared, batch.threads, dweight ? weight.taps * quarter * quarter : 0);
  const InputEpilogue epilogue(shared, batch.threads, 4 * quarter, z, norm, dz);
  parallel(batch.threads, [&](Index part) {
    float* my_dweight = dweights.cleared(part);
    epilogue.begin(part);
    for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) {
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(branches.output.region(next.body, branches.pool().readers(next.frames)), grad.grad,
                   grad.raw);
      prefetch.add(branches.input.region(next), z, dz.grad);
      for (Index branch = 0; branch < 2; ++branch) {
        convolve_backward(branches.convolution(branch), *tiles, grad, z, norm, panels, branch * kBranchTaps,
                          dz.grad, my_dweight);
      }
      pool_backward(branches.pool(), *tiles, grad, z, norm, dz.grad);
      copy_backward(branches.copy(), *tiles, grad, dz.grad);
      const Region normed = branches.input.channels(0, 3 * quarter).region(*tiles);
      const Region copied = branches.copy().input.region(*tiles);
      epilogue.finish(part, normed.of(dz.grad), true, normed);
      epilogue.finish(part, copied.of(dz.grad), false, copied);
    }
  });
  dweights.write(dweight);
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
