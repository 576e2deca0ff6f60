// Matrices as the product's elements. In float32 they are that already, and nothing is copied.
#pragma once

#include "cpu/simd/lanes.h"
#include "cpu/simd/tiles.h"

namespace astm::ASTM_ISA {

// A matrix whose depth runs along its rows, as in the left operand `x` of `x w`.
using RoundedIn = Strided<const Rounded>;
using RoundedOut = Strided<Rounded>;

// A matrix whose depth runs down its columns: each row of elements holds `kPerElement` rows of values.
using PairedIn = Strided<const Element>;

// Room for such rows. The spare half of a row's last element is cleared.
RoundedOut take_rounded(Scratch& scratch, Index rows, Index columns);

// A matrix in these two forms, for an operand that serves several products. Joints pair up within a frame,
// which so has `elements(joints)` rows.
RoundedIn rounded(Scratch& scratch, In matrix, Index rows, Index columns);
PairedIn paired(Scratch& scratch, In matrix, Index frames, Index joints, Index columns);

// An operand in both forms. In float32 they are one matrix.
struct Operand {
  RoundedIn rows;
  PairedIn pairs;
};

// `fill_rows` into an operand, in one pass: its pairs, and `WithRows` its rows too.
template <bool WithRows, class Column>
Operand make_operand(Scratch& scratch, Index rows, [[maybe_unused]] Index joints, Index columns,
                     const Column& column) {
#ifdef ASTM_BFLOAT16
  const Index frames = rows / joints;
  const RoundedOut rounded = WithRows ? take_rounded(scratch, rows, columns) : RoundedOut{};
  const auto pairs = take_matrix<Element>(scratch, frames * elements(joints), columns);
  for (Index frame = 0; frame < frames; ++frame) {
    each_lanes(columns, [&column, rounded, pairs, frame, joints](auto lanes, Index c) {
      const auto value = column(lanes, c);
      const Index end = (frame + 1) * joints;
      for (Index row = frame * joints, index = frame * elements(joints); row < end; row += 2, ++index) {
        const auto first = value(row), second = row + 1 < end ? value(row + 1) : lanes.zero();
        lanes.store(pairs.at(index, c), pair(first, second));
        if (WithRows) lanes.store(rounded.at(row, c), first);
        if (WithRows && row + 1 < end) lanes.store(rounded.at(row + 1, c), second);
      }
    });
  }
  return {rounded, pairs};
#else
  const Out matrix = take_matrix(scratch, rows, columns);
  fill_rows(rows, columns, matrix, column);
  return {matrix, matrix};
#endif
}

#ifdef ASTM_BFLOAT16
PairedIn paired(Scratch& scratch, RoundedIn matrix, Index frames, Index joints, Index columns);
void round_rows(In from, Index rows, Index columns, RoundedOut to);
void pair_rows(In from, Index frames, Index joints, Index columns, Strided<Element> to);
#endif

}  // namespace astm::ASTM_ISA
