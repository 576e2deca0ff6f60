// A convolution over frames, one tile at a time. Frames that the same taps reach share one product, so the
// padding costs nothing.
#pragma once

#include "cpu/simd/int8.h"
#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {

// With fewer channels, the sums of Winograd's schemes cost more than they save. A judgement.
constexpr Index kWinogradChannels = 32;

// Output frame o reads the input frames `o * stride + shift(tap)` that exist.
struct Window {
  Slice input, output;
  Index taps, dilation, stride;

  Index shift(Index tap) const { return (tap - taps / 2) * dilation; }

  // The input frames that these output frames read.
  Span sources(Span outputs) const {
    const Span all{outputs.begin * stride + shift(0), (outputs.end - 1) * stride + shift(taps - 1) + 1};
    return all.within({0, input.frames});
  }

  // The output frames that read one of these input frames through this tap, or through any.
  Span readers(Span inputs, Index tap) const {
    const auto first_from = [&](Index frame) {
      return min(ceil_div(max(frame - shift(tap), 0), stride), output.frames);
    };
    return {first_from(inputs.begin), first_from(inputs.end)};
  }
  Span readers(Span inputs) const { return {readers(inputs, taps - 1).begin, readers(inputs, 0).end}; }
};

// Consecutive frames of one body. All others count as 0.
template <class T>
struct FramesOf {
  Strided<const T> rows;
  Span span;
  Index joints, columns;

  const T* at(Index frame, Index joint) const {
    return span.begin <= frame && frame < span.end ? rows.at((frame - span.begin) * joints + joint) : nullptr;
  }
};

using Frames = FramesOf<float>;

// The gradient of a weight (taps, C_out, C_in).
struct TapGradients {
  float* data;
  Index c_out, c_in;

  Out tap(Index index) const { return {data + index * c_out * c_in, c_in}; }
};

// Writes a tile of output frames. The window's taps are those of `weight` from `first_tap` on.
void convolve(const Window& window, const Tile& tile, const float* x, const Activation& before,
              const Panels& weight, Index first_tap, float* out);

// One thread's input to a convolution by a weight in eight bits. Taps add up a joint's rows, which so share
// their range over the whole body: a tile's own would make a result depend on how the batch is cut.
class QuantisedInput {
 public:
  QuantisedInput() = default;
  QuantisedInput(Scratch& scratch, const Window& window, Index most_frames, float steps = kByteSteps);

  // At least the frames that this tile of outputs reads, until the next call.
  FramesOf<Quad> read_by(const Window& window, const Tile& tile, const float* x, const Activation& before);

 private:
  QuantisedOut rows_{};
  float steps_ = 0;
  Index body_ = -1;  // whose rows those are
};

void convolve(const Window& window, const Tile& tile, const FramesOf<Quad>& x, const Int8Panels& weight,
              Index first_tap, float* out);

// For a tile of input frames: writes the gradient of the activated `x` and adds to the gradient of the
// whole weight, whose taps may be wider than the window. Either may be null.
void convolve_backward(const Window& window, const Tile& tile, const Gradient& grad, const float* x,
                       const Activation& before, const Panels& weight, Index first_tap, float* dx,
                       const TapGradients& dweight);

// The whole primitive and its backward, for a stride and a dilation of 1 and a multiple of three taps.
void long_conv(const Batch& batch, const Window& window, const float* x, const Activation& before,
               const Weight& weight, const Activation& after, float* out, float* moments);
void long_conv_backward(const Batch& batch, const Window& window, const Gradient& grad, const float* x,
                        const Activation& before, const Weight& weight, const InputGradient& dx,
                        float* dweight);

// The whole primitive for nine taps, on a weight that came packed with its factors after its panels.
bool suits_phases(const Batch& batch, const Window& window, const Weight& weight);
void phase_conv(const Batch& batch, const Window& window, const float* x, const Activation& before,
                const Weight& weight, const Activation& after, float* out, float* moments);
// The floats of those factors, if the weight has any, and their making from the panels at `packed`.
Index phase_factors_size(const Weight& weight);
void pack_phase_factors(const Weight& weight, Index threads, float* packed);

}  // namespace astm::ASTM_ISA
