#include "cpu/simd/elements.h"

namespace astm::ASTM_ISA {

RoundedOut take_rounded(Scratch& scratch, Index rows, Index columns) {
  const Out room = take_matrix(scratch, rows, elements(columns));
  const RoundedOut matrix{reinterpret_cast<Rounded*>(room.data), room.stride * kPerElement};
  for (Index row = 0; columns % kPerElement != 0 && row < rows; ++row) store(matrix.at(row, columns), 0.f);
  return matrix;
}

#ifdef ASTM_BFLOAT16
void pair_rows(In from, Index frames, Index joints, Index columns, Strided<Element> to) {
  for (Index frame = 0; frame < frames; ++frame, from = from.from(joints)) {
    for (Index joint = 0; joint < joints; joint += 2, to = to.from(1)) {
      const float *first = from.at(joint), *second = joint + 1 < joints ? from.at(joint + 1) : nullptr;
      each_vector(columns, [&](auto zero, Index c) {
        using V = decltype(zero);
        store(to.data + c, pair(load<V>(first + c), second ? load<V>(second + c) : zero));
      });
    }
  }
}

void round_rows(In from, Index rows, Index columns, RoundedOut to) {
  const bool one_run = from.stride == columns && to.stride == columns;
  for (Index row = 0; row < (one_run ? 1 : rows); ++row) {
    each_vector(one_run ? rows * columns : columns,
                [=](auto v, Index c) { store(to.at(row, c), load<decltype(v)>(from.at(row, c))); });
  }
}

RoundedIn rounded(Scratch& scratch, In matrix, Index rows, Index columns) {
  const RoundedOut to = take_rounded(scratch, rows, columns);
  round_rows(matrix, rows, columns, to);
  return to;
}

PairedIn paired(Scratch& scratch, In matrix, Index frames, Index joints, Index columns) {
  const auto to = take_matrix<Element>(scratch, frames * elements(joints), columns);
  pair_rows(matrix, frames, joints, columns, to);
  return to;
}
#else
RoundedIn rounded(Scratch&, In matrix, Index, Index) { return matrix; }

PairedIn paired(Scratch&, In matrix, Index, Index, Index) { return matrix; }
#endif

}  // namespace astm::ASTM_ISA
