// A tile's products with a weight. Wide ones take two levels of Strassen's scheme: each matrix is cut into
// 4 x 4 parts and spread into 49 blocks, which are signed sums of those parts. Blocks multiply one to one, in
// 49 products where the parts would need 64, and the result is gathered from its blocks in the same way.
//
// The gradients are those of the 49 products, so one spread gradient serves the input's and the weight's.
#pragma once

#include "cpu/simd/product.h"

namespace astm::ASTM_ISA {

// The matrices of `output = input weight'`, and `weight'` itself. A gradient has the role of its matrix.
enum class Role { kInput, kWeight, kOutput, kTransposedWeight };

// Whether a call gains more by the scheme than its sums cost, and the weight suits it. Backward takes no
// packed weight.
bool splits_forward(const Batch& batch, const Weight& weight);
bool splits_backward(const Batch& batch, const Weight& weight);

// A split matrix as the products take it. Without `split` it has no blocks.
class Blocks {
 public:
  Blocks(Scratch& scratch, bool split, Role role, Index rows, Index columns);

  void spread(In matrix) const;
  void gather(Out matrix) const;
  Out operator[](Index block) const { return {first_.data + block * distance_, first_.stride}; }

  const Index count, rows, columns;  // of the blocks

 private:
  template <bool Spread>
  void convert(Out matrix) const;

  Role role_;
  Out first_{};
  Index matrix_rows_, distance_ = 0;
  float* spare_row_ = nullptr;  // stands in for the rows that the last four lack
};

// Only float32 splits a matrix, and there a rounded one holds floats.
inline Out as_floats(RoundedIn m) {
  return {reinterpret_cast<float*>(const_cast<Rounded*>(m.data)), m.stride};
}

// `Panels::forward` and `Panels::backward`. A split weight has 49 taps for each of its own.
Panels forward_blocks(Scratch& scratch, bool split, const Weight& weight, Index threads);
Panels backward_blocks(Scratch& scratch, bool split, const Weight& weight, Index threads);

// c = a w, or c += a w, with w one tap of the weight.
void multiply(const Blocks& a, const Panels& weight, Index tap, const Blocks& c, bool accumulate);

// One thread's part of a weight's gradient, which is in `sum` when this object ends. `sum` may be null.
class WeightGradient {
 public:
  WeightGradient(Scratch& scratch, bool split, const Weight& weight, float* sum);
  ~WeightGradient();
  void add(const Blocks& dy, const Blocks& x, Index tap) const;
  // For a weight that is not split.
  void add(PairedIn dy, PairedIn x, Index rows, Index tap) const;

  float* const sum;

 private:
  Weight weight_;
  float* blocks_;
  Index distance_;
};

}  // namespace astm::ASTM_ISA
