// The element-wise work on a tile's way into and out of a product: norms, ReLUs and their sums.
#pragma once

#include "cpu/simd/rounding.h"

namespace astm::ASTM_ISA {

// Some rows and channels of an activation that is `width` channels wide.
struct Region {
  Index row, rows, column, columns, width;

  template <class T>
  Strided<T> of(T* tensor) const {
    return {tensor ? tensor + row * width + column : nullptr, width};
  }
};

// An activation's sizes, and the channels that a kernel works on.
struct Slice {
  Index frames, joints, width, column = 0, columns = width;

  Region region(Index body, Span span) const {
    return {(body * frames + span.begin) * joints, span.size() * joints, column, columns, width};
  }
  Region region(const Tile& tile) const { return region(tile.body, tile.frames); }
  Slice channels(Index first, Index count) const { return {frames, joints, width, first, count}; }
};

void copy_rows(In from, Index rows, Index columns, Out to);
void clear_rows(Index rows, Index columns, Out to);

// The region of `x` after the activation, which may be empty. `to` may be that region itself.
void apply_activation(const float* x, const Activation& activation, bool relu, const Region& region, Out to);

// The same with its ReLU, in scratch memory, or where it lies if the activation is empty.
In activated(Scratch& scratch, const float* x, const Activation& activation, const Region& region);

// The same as a product's left operand.
RoundedIn activated_rounded(Scratch& scratch, const float* x, const Activation& activation,
                            const Region& region);

// The same for a product that sums over the rows, always in scratch memory.
PairedIn activated_paired(Scratch& scratch, const float* x, const Activation& activation,
                          const Region& region, Index joints);

// The region of the gradient, in a body of this weight.
void apply_gradient(const Gradient& gradient, float weight, const Region& region, Out to);

// The same as an operand in both forms, for the input's gradient and for the weight's.
Operand gradient_operand(Scratch& scratch, const Gradient& gradient, float weight, const Region& region,
                         Index joints);

// The end of a forward kernel in one thread: applies `after` to each finished tile, or measures it.
class Epilogue {
 public:
  Epilogue(Scratch& scratch, Index part, Index channels, const Activation& after, float* out, float* moments);
  ~Epilogue();  // writes this part's moments
  void finish(const Region& region, float weight);

 private:
  Index channels_;
  Activation after_;
  float *out_, *moments_;
  float* centre_ = nullptr;  // the first tile's mean
  double* sums_ = nullptr;   // of deviations from it, then of their squares
  double count_ = 0;
};

// The end of a backward kernel: takes gradients back through an activation, and forms its norms' sums.
class InputEpilogue {
 public:
  InputEpilogue(Scratch& scratch, Index parts, Index channels, const float* x, const Activation& activation,
                const InputGradient& dx);
  void begin(Index part) const { sums_.cleared(part); }
  // `grad` may be the region of `dx` itself.
  void finish(Index part, In grad, bool relu, const Region& region) const;
  void write_sums() const;

 private:
  Index channels_;
  const float* x_;
  Activation activation_;
  InputGradient dx_;
  Partials<double> sums_;  // of g, of g * (x - mean), and of the same for the residual
};

}  // namespace astm::ASTM_ISA
