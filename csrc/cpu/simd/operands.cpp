// The ways into the layouts that the product reads.
#include "cpu/simd/int8.h"

namespace astm::ASTM_ISA {
namespace {

// The panels of a weight, without their data.
Panels panels_of(const Weight& weight, bool forward) {
  const Index depth = elements(forward ? weight.c_in : weight.c_out);
  return {nullptr, depth, ceil_div(forward ? weight.c_out : weight.c_in, kPanel) * depth * kPanel};
}

Index packed_taps(const Weight& weight, bool with_sums) {
  return with_sums ? weight.taps / 3 * 5 : weight.taps;
}

Panels pack_in_scratch(Scratch& scratch, const Weight& weight, bool forward, bool with_sums, Index threads) {
  const Panels panels = panels_of(weight, forward);
  float* packed = take(scratch, packed_taps(weight, with_sums) * panels.distance);
  pack_panels(weight, forward, with_sums, threads, packed);
  return {packed, panels.depth, panels.distance};
}

// The floats of the panel that starts at this column.
void fill_panel(const Weight& weight, bool forward, Index tap, Index column, Out panel) {
  const Index columns = forward ? weight.c_out : weight.c_in, depth = forward ? weight.c_in : weight.c_out;
  if (!Floating::kRounds && forward && weight.packed) {  // it only lacks its sums
    const float* packed = weight.packed + tap * panels_of(weight, true).distance + column * depth;
    return copy_rows({packed, kPanel}, depth, kPanel, panel);
  }
  const In matrix{weight.value + tap * columns * depth, weight.c_in};
  const Index width = min(kPanel, columns - column);
  if (width < kPanel) clear(panel.data, depth * kPanel);
  if (forward) return transpose(matrix.from(column), width, depth, panel);
  each_strip(depth, width, [&](auto v, Index j, Index first, Index end) {
    for (Index k = first; k < end; ++k) store(panel.at(k, j), load<decltype(v)>(matrix.at(k, column + j)));
  });
}

#ifdef ASTM_BFLOAT16
// The matrices of an operand. One that serves the whole batch, or all terms, is rounded once.
struct Stack {
  Index batch, terms;

  template <class Operand>
  Stack(const Operand& operand, const Extent& extent)
      : batch(operand.batch ? extent.batch : 1), terms(operand.term ? extent.terms : 1) {}

  Index count() const { return batch * terms; }

  // Calls `f(first float, index)` for each, and gives `to` their distances, if each has this size.
  template <class Operand, class Converted, class F>
  Converted convert(const Operand& from, Converted to, Index size, const F& f) const {
    for (Index i = 0; i < count(); ++i) f(from.data + i / terms * from.batch + i % terms * from.term, i);
    to.batch = batch > 1 ? terms * size : 0;
    to.term = terms > 1 ? size : 0;
    return to;
  }
};

LeftOf<Element> converted(Scratch& scratch, const Left& a, const Extent& extent) {
  const Stack stack(a, extent);
  const Index rows = extent.rows, depth = extent.depth;
  if (a.step == 1 && stack.count() == 1) return left(rounded(scratch, {a.data, a.row}, rows, depth));
  if (a.row == 1) {
    const auto to = take_matrix<Element>(scratch, stack.count() * elements(depth), rows);
    return stack.convert(a, transposed(to), elements(depth) * to.stride, [&](const float* from, Index index) {
      pair_rows({from, a.step}, 1, depth, rows, to.from(index * elements(depth)));
    });
  }
  const RoundedOut to = take_rounded(scratch, stack.count() * rows, depth);
  return stack.convert(a, left(to), rows * left(to).row, [&](const float* from, Index index) {
    if (a.step == 1) return round_rows({from, a.row}, rows, depth, to.from(index * rows));
    for (Index i = 0; i < rows; ++i) {
      for (Index k = 0; k < depth; ++k) store(to.at(index * rows + i, k), from[i * a.row + k * a.step]);
    }
  });
}

RightOf<Element> converted(Scratch& scratch, const Right& b, const Extent& extent) {
  const Stack stack(b, extent);
  const Index rows = elements(extent.depth), columns = extent.columns;
  const Index run = b.panel == kPanel ? columns : kPanel;  // of neighbouring columns
  const auto to = take_matrix<Element>(scratch, stack.count() * rows, columns);
  return stack.convert(b, right(to), rows * to.stride, [&](const float* from, Index index) {
    for (Index column = 0; column < columns; column += run) {
      pair_rows({from + place(column, b.panel), b.step}, 1, extent.depth, min(run, columns - column),
                to.from(index * rows, column));
    }
  });
}
#endif

}  // namespace

#ifdef ASTM_BFLOAT16
void multiply(Left a, RightOf<Element> b, Result c, Extent extent) {
  Scratch scratch;
  multiply(converted(scratch, a, extent), b, c, extent);
}

void multiply(LeftOf<Element> a, Right b, Result c, Extent extent) {
  Scratch scratch;
  multiply(a, converted(scratch, b, extent), c, extent);
}

void multiply(Left a, Right b, Result c, Extent extent) {
  Scratch scratch;
  multiply(converted(scratch, a, extent), b, c, extent);
}
#endif

void transpose(In from, Index rows, Index columns, Out to) {
  using V = Vector<4>;
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index i = 0; i < whole_rows; i += 4) {
    for (Index j = 0; j < whole_columns; j += 4) {
      const V p = load<V>(from.at(i, j)), q = load<V>(from.at(i + 1, j));
      const V r = load<V>(from.at(i + 2, j)), s = load<V>(from.at(i + 3, j));
#ifdef __clang__
#define ASTM_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define ASTM_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Vector<4, int>{__VA_ARGS__})
#endif
      const V pq_low = ASTM_SHUFFLE(p, q, 0, 4, 1, 5), pq_high = ASTM_SHUFFLE(p, q, 2, 6, 3, 7);
      const V rs_low = ASTM_SHUFFLE(r, s, 0, 4, 1, 5), rs_high = ASTM_SHUFFLE(r, s, 2, 6, 3, 7);
      store(to.at(j, i), ASTM_SHUFFLE(pq_low, rs_low, 0, 1, 4, 5));
      store(to.at(j + 1, i), ASTM_SHUFFLE(pq_low, rs_low, 2, 3, 6, 7));
      store(to.at(j + 2, i), ASTM_SHUFFLE(pq_high, rs_high, 0, 1, 4, 5));
      store(to.at(j + 3, i), ASTM_SHUFFLE(pq_high, rs_high, 2, 3, 6, 7));
    }
  }
  for (Index i = 0; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) *to.at(j, i) = *from.at(i, j);
  }
}

void transpose_paired(In from, Index rows, Index columns, Strided<Element> to) {
  Scratch scratch;
  const auto values = as_elements(rounded(scratch, from, rows, columns));
  transpose({reinterpret_cast<const float*>(values.data), values.stride}, rows, elements(columns),
            {reinterpret_cast<float*>(to.data), to.stride});
}

void pack_panels(const Weight& weight, bool forward, bool with_sums, Index threads, float* packed) {
  const Index depth = forward ? weight.c_in : weight.c_out, size = depth * kPanel;
  const Index panels = ceil_div(forward ? weight.c_out : weight.c_in, kPanel);
  const Index read = with_sums ? 3 : 1, written = with_sums ? 5 : 1;  // the taps of a group
  constexpr Index kWorthThreads = 8192;  // a judgement: fewer floats are packed before a thread wakes
  if (weight.taps * panels * size < kWorthThreads) threads = 1;
  parallel(threads, [&](Index part) {
    Scratch scratch;
    float* const unrounded = Floating::kRounds ? take(scratch, written * size) : nullptr;
    const Span mine = share(weight.taps / read * panels, threads, part);
    for (Index index = mine.begin; index < mine.end; ++index) {
      const Index group = index / panels, panel = index % panels;
      const auto target = [&](Index i) {
        const Index tap = i < read ? group * read + i : weight.taps + 2 * group + i - read;
        return packed + (tap * panels + panel) * elements(depth) * kPanel;
      };
      const auto floats = [&](Index i) { return Floating::kRounds ? unrounded + i * size : target(i); };
      for (Index i = 0; i < read; ++i) {
        fill_panel(weight, forward, group * read + i, panel * kPanel, {floats(i), kPanel});
      }
      for (Index at = 0; with_sums && at < size; at += kLanes) {
        using V = Vector<kLanes>;
        const V outer = load<V>(floats(0) + at) + load<V>(floats(2) + at), middle = load<V>(floats(1) + at);
        store(floats(3) + at, 0.5f * (outer + middle));
        store(floats(4) + at, 0.5f * (outer - middle));
      }
#ifdef ASTM_BFLOAT16
      for (Index i = 0; i < written; ++i) {
        pair_rows({floats(i), kPanel}, 1, depth, kPanel, {reinterpret_cast<Element*>(target(i)), kPanel});
      }
#endif
    }
  });
}

Index Panels::size(const Weight& weight) {
  return packed_taps(weight, keeps_sums(weight)) * panels_of(weight, true).distance;
}

Panels Panels::forward(Scratch& scratch, const Weight& weight, Index threads, bool with_sums) {
  if (is_int8(weight)) return {};
  if (!packed_of(weight) || (with_sums && !keeps_sums(weight)))
    return pack_in_scratch(scratch, weight, true, with_sums, threads);
  const Panels panels = panels_of(weight, true);
  return {packed_of(weight), panels.depth, panels.distance};
}

Panels Panels::backward(Scratch& scratch, const Weight& weight, Index threads, bool with_sums) {
  return pack_in_scratch(scratch, weight, false, with_sums, threads);
}

}  // namespace astm::ASTM_ISA
