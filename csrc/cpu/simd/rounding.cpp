#include "cpu/simd/rounding.h"

namespace astm::ASTM_ISA {

RoundedOut take_rounded(Scratch& scratch, Index rows, Index columns) {
  const Out room = take_matrix(scratch, rows, elements(columns));
  const RoundedOut matrix{reinterpret_cast<Rounded*>(room.data), room.stride * kPerElement};
  for (Index row = 0; columns % kPerElement != 0 && row < rows; ++row) store(matrix.at(row, columns), 0.f);
  return matrix;
}

#ifdef ASTM_BFLOAT16
namespace {

// A vector of elements from two rows. A null `second` is 0.
template <class Lanes>
inline auto pair_at(Lanes lanes, const float* first, const float* second) {
  return pair(lanes.load(first), second ? lanes.load(second) : lanes.zero());
}

template <class Lanes>
inline auto pair_at(Lanes lanes, const Rounded* first, const Rounded* second) {
  return second ? lanes.load(first) | lanes.load(second) << 16 : lanes.load(first);
}

template <class T>
void pair_any(Strided<const T> from, Index frames, Index joints, Index columns, Strided<Element> to) {
  for (Index frame = 0; frame < frames; ++frame, from = from.from(joints)) {
    for (Index joint = 0; joint < joints; joint += 2, to = to.from(1)) {
      const T *first = from.at(joint), *second = joint + 1 < joints ? from.at(joint + 1) : nullptr;
      each_lanes(columns, [=](auto lanes, Index c) {
        lanes.store(to.data + c, pair_at(lanes, first + c, second ? second + c : nullptr));
      });
    }
  }
}

template <class T>
PairedIn paired_any(Scratch& scratch, Strided<const T> matrix, Index frames, Index joints, Index columns) {
  const auto to = take_matrix<Element>(scratch, frames * elements(joints), columns);
  pair_any(matrix, frames, joints, columns, to);
  return to;
}

}  // namespace

void pair_rows(In from, Index frames, Index joints, Index columns, Strided<Element> to) {
  pair_any(from, frames, joints, columns, to);
}

void round_rows(In from, Index rows, Index columns, RoundedOut to) {
  const bool one_run = from.stride == columns && to.stride == columns;
  for (Index row = 0; row < (one_run ? 1 : rows); ++row) {
    each_lanes(one_run ? rows * columns : columns,
               [=](auto lanes, Index c) { lanes.store(to.at(row, c), lanes.load(from.at(row, c))); });
  }
}

RoundedIn rounded(Scratch& scratch, In matrix, Index rows, Index columns) {
  const RoundedOut to = take_rounded(scratch, rows, columns);
  round_rows(matrix, rows, columns, to);
  return to;
}

PairedIn paired(Scratch& scratch, In matrix, Index frames, Index joints, Index columns) {
  return paired_any(scratch, matrix, frames, joints, columns);
}

PairedIn paired(Scratch& scratch, RoundedIn matrix, Index frames, Index joints, Index columns) {
  return paired_any(scratch, matrix, frames, joints, columns);
}
#else
RoundedIn rounded(Scratch&, In matrix, Index, Index) { return matrix; }

PairedIn paired(Scratch&, In matrix, Index, Index, Index) { return matrix; }
#endif

}  // namespace astm::ASTM_ISA
